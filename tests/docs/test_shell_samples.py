"""The manual's shell samples run. Those that cannot are at least well formed."""

import re
import shlex
import subprocess

import pytest
from manual import PAGES, ROOT, blocks_of, pages_where

from normkit.aclnn import TOOLKIT
from normkit.tools.cli import build_parser, main
from support import environment_with_dev_programs

# How a line starts, and what covers it instead.
NOT_RUN = {
    "pip install": "make install-check",
    "make build": "CI's own command",
    "make lint test": "CI's own command",
    "make test": "CI's own command",
    "make nightly": "the scheduled workflow's own command",
    "make toolkit-check": "needs CANN; toolkit/test_toolkit_check.py runs its steps on the stand-in",
    "pip download": "needs PyPI",
    "python docs/build_reference.py": "test_agreement.py, which leaves the page as it is",
    "python cmake/generate.py": "toolkit/test_consistency.py, which leaves the sources as they are",
    "normkit report": "cli/test_report.py",
    "source /usr/local/Ascend": "needs CANN",
    "normkit verify --backend npu": "needs a chip; npu/scenarios/host_ops.py runs it on the virtual one",
    "torchrun": "distributed/test_torchrun_example.py, which keeps it on loopback",
}
# Whole lines that take minutes, and the options that shorten them.
SHORTENED = {
    "normkit bench": "ada_layer_norm/plain --shape 2,8,64 --dtype bf16 --rounds 1 --no-compile",
    "python benchmarks/softmax_spread.py": "--samples 1 --mib 1",
}

# Blocks with such a line take ten seconds or more, and are left to `make nightly`. The ordinary suite checks
# their syntax, and has quicker tests of the same commands.
LONG = ("make installer", "cmake ", "normkit run", "python tests/sim/mutate_syncs.py", "python benchmarks/")


def is_long(command):
    return command.startswith(LONG) or command == "normkit verify"


def commands_of(block):
    lines = block.code.replace("\\\n", " ").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def scripts():
    """Each block's lines that can run, once: a Chinese page shares the English one's."""
    found = {}
    for page in PAGES:
        for number, block in enumerate(b for b in blocks_of(page) if b.language == "sh"):
            commands = [command for command in commands_of(block) if not command.startswith(tuple(NOT_RUN))]
            script = "\n".join(f"{command} {SHORTENED.get(command, '')}" for command in commands)
            marks = [pytest.mark.slow] if any(map(is_long, commands)) else []
            if script:
                found.setdefault(script, pytest.param(script, id=f"{page.name}-{number}", marks=marks))
    return found.values()


@pytest.mark.parametrize("script", scripts())
def test_shell_samples_run(script, tmp_path, monkeypatch):
    commands = [shlex.split(line) for line in script.splitlines()]
    if all(program == "normkit" and words[0] != "run" for program, *words in commands):
        # In this interpreter, since another takes seconds to import torch.
        monkeypatch.chdir(tmp_path)
        assert [main(words) for _, *words in commands] == [0] * len(commands)
        return
    for entry in ROOT.iterdir():
        if entry.name != "build":
            (tmp_path / entry.name).symlink_to(entry)
    environment = environment_with_dev_programs()
    script = re.sub(r"(?<![^\s=])/(tmp|opt)/", f"{tmp_path}/", script)
    if "make installer" in script:
        environment |= {"ASCEND_HOME_PATH": str(TOOLKIT), "LD_LIBRARY_PATH": str(TOOLKIT / "lib64")}
        script = script.replace("build/installer/", f"{ROOT}/build/installer/")
    done = subprocess.run(
        ["bash", "-ec", f'normkit() {{ python -m normkit "$@"; }}\n{script}'],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pages_where(lambda block: block.language == "sh")
def test_commands_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    for command in (c for block in blocks_of(page) if block.language == "sh" for c in commands_of(block)):
        program, *words = shlex.split(command)
        if program == "normkit":
            build_parser().parse_args(words)
        if program == "make":
            assert set(words) <= targets, command
        for word in words:
            if word.startswith(("examples/", "benchmarks/", "tests/")):
                assert (ROOT / word).exists(), command
