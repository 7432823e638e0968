"""What the extension in a wheel says of itself, without being run."""

import re
import sys
import zipfile

import lief

from tests.stress.installs import ROOT, run

# A link for macOS leaves Python's symbols undefined, and so would let any other pass unseen. These
# are in libSystem from macOS 11 on; zig's own list of it is that of a newer system.
IN_MACOS_11 = re.compile(r"TODO")


def extension_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith((".so", ".pyd")))
        return lief.parse(archive.read(name))


def check_for_linux(wheel, platform):
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel, cwd=ROOT).split())
    glibc, machine = re.search(r'platform tag: "manylinux_2_(\d+)_(\w+)"', report).groups()
    assert int(glibc) <= 28, report
    assert platform.endswith(machine), report
    binary, tags = extension_in(wheel), lief.ELF.DynamicEntry.TAG
    assert not binary.has(tags.RPATH), "it names a folder of this machine"
    assert not binary.has(tags.RUNPATH), "it names a folder of this machine"


def check_for_windows(wheel):
    binary = extension_in(wheel)
    assert [x.name for x in binary.exported_functions] == ["PyInit__native"]
    others = {name for name in binary.libraries if not name.startswith("api-ms-win-crt-")}
    assert others == {"python3.dll", "KERNEL32.dll"}, others


def check_for_macos(wheel, platform):
    pass
