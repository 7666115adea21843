"""Builds the op project in this folder for the simulator, then checks and profiles its operator."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import normkit
from normkit import aclnn


def build(project: Path, folder: Path) -> Path:
    """CANN's usual three steps, with the stand-in as the toolkit. Returns the installed vendor folder."""

    def run(*command: str | Path) -> None:
        environment = os.environ | {"ASCEND_HOME_PATH": str(aclnn.TOOLKIT)}
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr)

    run("cmake", "-S", project, "-B", folder / "build", f"-DASC_DIR={aclnn.TOOLKIT}/lib64/cmake")
    run("cmake", "--build", folder / "build", "--target", "package")
    run(next(folder.glob("build/*.run")), f"--install-path={folder}")
    return folder / "vendors/my_ops"


def main() -> None:
    x = torch.randn(4099, 1001)
    y = torch.empty_like(x)
    with tempfile.TemporaryDirectory() as folder:
        aclnn.load_sim_package(build(Path(__file__).parent, Path(folder)))
        with normkit.simulate("Ascend910B1") as run:
            aclnn.run_on_sim("MySilu", inputs=[x], attrs=[], outputs=[y])
    torch.testing.assert_close(y, torch.nn.functional.silu(x))
    (launch,) = run.launches
    print(f"{launch.op} matches PyTorch: {launch.micros:.1f} us modelled, bound by {launch.bottleneck}")
    print(", ".join(f"{unit} {load:.0%}" for unit, load in launch.load.items()))


if __name__ == "__main__":
    main()
