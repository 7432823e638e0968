"""Checks one of the wheels in dist/, as far as an x86-64 Linux machine allows.

`make test-wheels` and `make test-windows` run this. Other arguments go to pytest.
"""

import argparse
import sys
from pathlib import Path

from tests.stress.installs import ROOT, USES, run, try_install
from tests.stress.wheels import binaries, emulators


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("platform", help="the wheel's tag, such as win_amd64")
    options, pytest_options = parser.parse_known_args()
    platform = options.platform
    (wheel,) = (ROOT / "dist").glob(f"*-cp311-abi3-{platform}.whl")

    run(Path(sys.executable).with_name("abi3audit"), "--strict", wheel, cwd=ROOT)
    if platform.startswith("macosx"):
        binaries.check_for_macos(wheel, platform)
    elif platform.startswith("manylinux"):
        binaries.check_for_linux(wheel, platform)
    else:
        binaries.check_for_windows(wheel)
    print(f"{wheel.name}: the binary is ok", flush=True)

    prefix = ROOT / "build" / platform / "prefix"
    if platform == "manylinux_2_28_x86_64":
        try_install("with no compiler", f"{wheel}[train]", use=USES["train"], bare_path=True)
    elif platform == "manylinux_2_28_aarch64":
        emulators.test_under_qemu(wheel, prefix, pytest_options)
    elif platform == "win_amd64":
        emulators.test_under_wine(wheel, prefix, pytest_options)


if __name__ == "__main__":
    main()
