"""normkit report, on a virtual NPU whose op package has a kernel that faults and one that hangs."""

import os
import platform
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import normkit
from normkit._startup import SIM_VENDOR
from normkit.aclnn import TOOLKIT
from normkit.tools.cli import main
from normkit.tools.cli.report import anonymous
from virtual_npu import virtual_environment

PACKAGE = Path(normkit.__file__).parent
SMALL = ["--shape=2,5,48", "--dtype=bf16", "--rounds=1"]
KERNEL = """
#include <unistd.h>
#include <cstdio>
#include "kernel_operator.h"
extern "C" void ascsim_kernel_entry(uint8_t* const*) { %s }
"""


def replace_kernel(package, name, body):
    (library,) = (package / SIM_VENDOR.relative_to(PACKAGE)).glob(f"**/libnk_{name}_0.so")
    includes = [f"-I{TOOLKIT}/include", f"-I{TOOLKIT}/include/ascendc"]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *includes, "-xc++", "-", "-o", library]
    subprocess.run([*command, f"-L{TOOLKIT}/lib64", "-lascsim"], input=KERNEL % body, text=True, check=True)


def rows_of(report):
    cells = (line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|"))
    return {first: rest for first, *rest in cells}


@pytest.mark.slow
def test_a_fault_and_a_hang_hide_no_other_operator(tmp_path, monkeypatch, capsys):
    package = shutil.copytree(PACKAGE, tmp_path / "alice's-files/normkit")
    hanging = tmp_path / "hanging"
    replace_kernel(package, "softmax_v2", f'std::fclose(std::fopen("{hanging}", "w")); for (;;) pause();')
    replace_kernel(package, "softmax_grad", "AscendC::Trap();")
    environment = virtual_environment(soc="Ascend910B3", PYTHONPATH=str(package.parent), LOGNAME="alice")
    for name, value in environment.items():
        monkeypatch.setenv(name, value.replace(str(PACKAGE), str(package)))

    wait = subprocess.Popen.wait

    def wait_until_it_hangs(worker, timeout):
        """The time limit passes as soon as the kernel hangs, however long the process took to start."""
        while timeout == 600 and worker.poll() is None:
            if hanging.exists():
                hanging.unlink()
                return wait(worker, 0.1)
            time.sleep(0.1)
        return wait(worker, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_until_it_hangs)
    output = tmp_path / "report.md"
    operators = ["softmax_v2", "softmax_grad", "log_softmax_grad"]
    assert main(["report", *operators, *SMALL, "--timeout=600", f"--output={output}"]) == 1
    assert capsys.readouterr().out.endswith(f"FAILED; wrote {output}\n")

    report = output.read_text()
    rows = rows_of(report)
    assert rows["npu"] == ["a virtual Ascend910B3"]
    assert rows["softmax_v2"][0] == "timed out after 600 s"
    assert "timed out after 600 s while checking softmax_v2/" in report
    assert rows["softmax_grad"][0] == "FAILED"
    assert "Trap" in report
    assert rows["operator"][3:] == ["measured us", "modelled us", "torch_npu us", "host us"]
    verdict, _, _, *times = rows["log_softmax_grad"]
    assert verdict == "ok"
    assert [float(micros) > 0 for micros in times] == [True] * 4
    for private in ("alice", str(tmp_path), f"/{platform.node()}/"):
        assert private not in report


@pytest.mark.slow
def test_with_no_npu_it_says_why_and_checks_the_cpu(tmp_path):
    assert main(["report", "ada_layer_norm/plain", *SMALL, f"--output={tmp_path / 'report.md'}"]) == 0
    report = (tmp_path / "report.md").read_text()
    assert "No NPU was checked" in report
    assert rows_of(report)["ada_layer_norm"][:3] == ["ok", "1", "plain bf16 2x5x48"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/data/li.wei/env/lib/torch/nn.py", line 3', 'File ".../nn.py", line 3'),
        ("cannot open /home/bob", "cannot open .../..."),
        ("alice@node7.corp.example: Alice_dump on node7", "<name>@<name>: <name>_dump on <name>"),
        ("peer 10.2.3.44:29500 closed", "peer <address>:29500 closed"),
        ("softmax_v2/last on npu, in op_kernel/softmax/kernel.h:7, with 2.7.1.post4 and malice", None),
    ],
)
def test_names_folders_and_addresses_are_left_out(monkeypatch, text, expected):
    monkeypatch.setitem(os.environ, "LOGNAME", "alice")
    monkeypatch.setattr(platform, "node", lambda: "node7.corp.example")
    assert anonymous(text) == (expected or text)
