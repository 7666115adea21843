"""What `pip install` builds. These reuse the build folder of `make build`, so they compile little."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = "vendors/normkit/op_api/lib/libcust_opapi.so"


def build_wheel(folder, toolkit=None):
    environment = {name: value for name, value in os.environ.items() if name != "ASCEND_HOME_PATH"}
    if toolkit:
        environment["ASCEND_HOME_PATH"] = str(toolkit)
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
        "-w",
        folder,
        ROOT,
    ]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def unpack_wheel(folder, toolkit=None):
    built = build_wheel(folder, toolkit)
    assert built.returncode == 0, built.stdout
    (wheel,) = folder.glob("normkit-*-py3-none-linux_*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site/normkit"


@pytest.mark.long
def test_the_wheel_runs_on_its_own_and_links_neither_torch_nor_python(tmp_path):
    package = unpack_wheel(tmp_path)
    assert (package / "native/call_path.cpp").is_file()
    assert (package / "_native/toolkit/opp").is_dir()
    assert not (package / "_native/npu").exists()
    linked = subprocess.check_output(["readelf", "-dW", *package.glob("_native/**/*.so")], text=True)
    assert "libascsim.so" in linked
    assert not any(word in linked for word in ("libtorch", "libc10", "libpython", f"{ROOT}/"))

    verify = ["-m", "normkit", "verify", "ada_layer_norm", "--shape=2,3,40", "--dtype=bf16"]
    environment = {**os.environ, "PYTHONPATH": str(package.parent)}
    subprocess.run(
        [sys.executable, *verify, "--backend=sim", "--backend=cpu"], env=environment, cwd=tmp_path, check=True
    )


@pytest.mark.slow
def test_with_a_toolkit_the_wheel_holds_the_package_for_a2_and_a3(tmp_path, cann_like_toolkit):
    package = unpack_wheel(tmp_path, cann_like_toolkit)
    assert (package / "_native/npu" / LIBRARY).is_file()
    configs = package / "_native/npu/vendors/normkit/op_impl/ai_core/tbe/config"
    assert sorted(path.name for path in configs.iterdir()) == ["ascend910_93", "ascend910b"]
