"""What normkit knows of CANN's versions and chips. The build reads this file too, so it imports no torch."""

import os
import re
from pathlib import Path

OLDEST = "8.5"
# Each kind of chip, or "compute unit": its models' names, and the first CANN that calls it so.
COMPUTE_UNITS = {
    "ascend910b": (r"Ascend910B\d", OLDEST),
    "ascend910_93": (r"Ascend910_93", OLDEST),
    "ascend950": (r"Ascend950", "9.0"),
}
# In an op package that normkit's build has installed: the version of the CANN that compiled it.
BUILT_WITH = "built_with_cann"

# The first is the documented place. An install that can only run operators has one of the others.
_VERSION_FILES = (
    ("*-linux/ascend_toolkit_install.info", "version"),
    ("share/info/runtime/version.info", "Version"),
    ("runtime/version.info", "version_dir"),
)


def compute_unit(soc: str) -> str | None:
    """The package folder for a chip that normkit is written for."""
    return next((unit for unit, (models, _) in COMPUTE_UNITS.items() if re.match(models, soc)), None)


def version(home: Path) -> str | None:
    """The version of the CANN at `home`, such as 8.3.RC1 or 9.0.0, if it states one."""
    for pattern, key in _VERSION_FILES:
        for path in home.glob(pattern):
            text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
            if found := re.search(rf"^{key}=(\d+\.\d+\S*)", text, re.MULTILINE):
                return found[1]
    return None


def version_in_use() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH")
    return version(Path(home)) if home else None


def is_older(found: str | None, needed: str) -> bool:
    """By the first two numbers. A CANN that states no version is given the benefit of the doubt."""

    def release(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:2]]

    return found is not None and release(found) < release(needed)


def too_old(found: str | None) -> str | None:
    return f"this CANN is {found}, and normkit needs {OLDEST} or later" if is_older(found, OLDEST) else None


def built_with(vendor: Path) -> str | None:
    return (vendor / BUILT_WITH).read_text() if (vendor / BUILT_WITH).exists() else None


def load_problem(vendor: Path) -> str | None:
    """Why the CANN in use cannot run this op package, or None."""
    found, built = version_in_use(), built_with(vendor)
    if not too_old(found) and built and is_older(found, built):
        return (
            f"this CANN is {found}, and the kernels were built with the later {built}: install normkit again"
        )
    return too_old(found)
