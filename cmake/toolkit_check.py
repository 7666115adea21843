"""For a CANN toolkit and no chip: builds the op package with CANN's compiler, and runs the aclnn example on
the toolkit's own simulator of an Atlas A2."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

import op_package
from build_host import ROOT, BuildError, cann, is_stand_in, named_toolkit

EXAMPLE = ROOT / "examples/aclnn/ada_layer_norm.cpp"
HOST_FOLDER = f"{platform.machine()}-linux"
SIMULATOR_FOLDERS = (f"{HOST_FOLDER}/simulator/dav_2201/lib", "tools/simulator/Ascend910B1/lib")
# The simulator's libraries, by the names under which they take the place of the runtime and the driver.
REPLACEMENTS = {"libruntime.so": "libruntime_camodel.so", "libascend_hal.so": "libnpu_drv_camodel.so"}


def library_path(first: list[Path], last: list[Path]) -> str:
    return ":".join(filter(None, map(str, [*first, os.environ.get("LD_LIBRARY_PATH", ""), *last])))


def link_simulator(toolkit: Path, links: Path) -> Path:
    """Fills `links`, and returns the simulator's own folder."""
    for simulator in (toolkit / name for name in SIMULATOR_FOLDERS):
        if all((simulator / library).is_file() for library in REPLACEMENTS.values()):
            links.mkdir()
            for name, library in REPLACEMENTS.items():
                (links / name).symlink_to(simulator / library)
            return simulator
    raise BuildError(f"{toolkit} has no A2 simulator in {' or '.join(SIMULATOR_FOLDERS)}")


def check(toolkit: Path, folder: Path) -> None:
    # The build loads the tiling library, and that links the driver. devlib has one that does nothing.
    os.environ["LD_LIBRARY_PATH"] = library_path([], [toolkit / "lib64", toolkit / HOST_FOLDER / "devlib"])
    installer = op_package.build_installer(ROOT, toolkit, folder / "package", ["ascend910b"])
    print(f"PASSED: CANN {cann.version(toolkit) or 'of no stated version'} built {installer}", flush=True)

    scratch = folder / "example"
    shutil.rmtree(scratch, ignore_errors=True)
    op_package.install(installer, scratch, ["--force"])
    vendor, links, program = scratch / "vendors/normkit", scratch / "links", scratch / EXAMPLE.stem
    simulator = link_simulator(toolkit, links)
    environment = {
        **os.environ,
        "ASCEND_CUSTOM_OPP_PATH": str(vendor),
        "LD_LIBRARY_PATH": library_path([links, simulator, vendor / "op_api/lib"], []),
    }
    flags = [f"-I{toolkit}/include", f"-I{vendor}/op_api/include", f"-L{toolkit}/lib64"]
    flags += [f"-L{vendor}/op_api/lib", "-lcust_opapi", "-lnnopbase", "-lascendcl"]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    op_package.run([*compiler, EXAMPLE, "-o", program, *flags], environment)
    # The simulator writes its logs into the current folder.
    op_package.run([program], environment, scratch)
    print(f"PASSED: {EXAMPLE.name} gave the right values on {simulator}")


def main() -> None:
    try:
        toolkit = named_toolkit()
        if toolkit is None or is_stand_in(toolkit):
            raise BuildError("ASCEND_HOME_PATH names no CANN toolkit: source its set_env.sh first")
        check(toolkit, ROOT / "build/toolkit-check")
    except BuildError as error:
        sys.exit(f"FAILED: {error}")


if __name__ == "__main__":
    main()
