"""Packs a staged `vendors/` tree into a self-extracting installer that takes CANN's --install-path."""

import sys
import tarfile
from pathlib import Path

SCRIPT = r"""#!/bin/sh
set -e
target=
for argument; do
    case $argument in --install-path=*) target=${argument#*=} ;; esac
done
case $target in
    /*) ;;
    *) echo "usage: $0 --install-path=<absolute path>" >&2; exit 1 ;;
esac
vendor=$target/vendors/@VENDOR@
rm -rf "$vendor"
mkdir -p "$vendor/bin"
tail -n +@ARCHIVE_LINE@ "$0" | tar -xf - -C "$target" --no-same-owner
cat > "$vendor/bin/set_env.bash" <<END
export ASCEND_CUSTOM_OPP_PATH="$vendor:\$ASCEND_CUSTOM_OPP_PATH"
export LD_LIBRARY_PATH="$vendor/op_api/lib:\$LD_LIBRARY_PATH"
END
exit 0
"""


def main() -> None:
    staging, installer = map(Path, sys.argv[1:])
    (vendor,) = (staging / "vendors").iterdir()
    script = SCRIPT.replace("@VENDOR@", vendor.name).replace("@ARCHIVE_LINE@", str(SCRIPT.count("\n") + 1))
    installer.parent.mkdir(parents=True, exist_ok=True)
    with installer.open("wb") as file:
        file.write(script.encode())
        with tarfile.open(fileobj=file, mode="w|") as archive:
            archive.add(vendor, f"vendors/{vendor.name}")
    installer.chmod(0o755)


if __name__ == "__main__":
    main()
