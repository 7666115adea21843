"""The eager and the C++ example, each run as the manual says. scenarios/graph.py runs that of graph mode."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from normkit._startup import SIM_VENDOR
from normkit.aclnn import TOOLKIT
from normkit.tools import cli
from virtual_npu import virtual_environment

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.long
def test_the_eager_example_through_the_command_line():
    kept = ("NORMKIT_CACHE_DIR", "NORMKIT_STRICT")
    environment = {**os.environ, **{name: virtual_environment()[name] for name in kept}}
    command = [sys.executable, "-m", "normkit", "run", "--soc", "Ascend910_9391", EXAMPLES / "npu_eager.py"]
    assert "on npu:0 match" in subprocess.check_output(command, env=environment, text=True)


def test_the_cpp_example(tmp_path):
    program = tmp_path / "ada_layer_norm"
    includes = [f"-I{TOOLKIT}/include", f"-I{SIM_VENDOR}/op_api/include"]
    links = [f"-L{TOOLKIT}/lib64", f"-L{SIM_VENDOR}/op_api/lib", "-lcust_opapi", "-lnnopbase", "-lascendcl"]
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{TOOLKIT}/lib64:{SIM_VENDOR}/op_api/lib"}
    source = EXAMPLES / "aclnn/ada_layer_norm.cpp"
    subprocess.run(
        ["c++", "-Wall", "-Werror", source, "-o", program, *includes, *links], env=environment, check=True
    )

    def run(package_path):
        return subprocess.run(
            program,
            env={**environment, "ASCEND_CUSTOM_OPP_PATH": package_path},
            capture_output=True,
            text=True,
        )

    assert run(str(SIM_VENDOR)).stdout == "8.6584 9.5528 10.8944 12.6833 as expected\n"
    assert "161001: no loaded op package defines NkAdaLayerNorm" in run("").stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["no_such_script.py"], "no_such_script.py does not exist"),
        (["--soc=Ascend310", __file__], "Ascend910B1"),
    ],
)
def test_normkit_run_refuses_bad_arguments(arguments, reason, capsys):
    assert cli.main(["run", *arguments]) == 2
    assert reason in capsys.readouterr().err
