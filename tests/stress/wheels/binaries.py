"""What the extension in a wheel says of itself, without being run."""

import re
import sys
import zipfile

import lief

from tests.stress.installs import ROOT, run

# zig links against a recent libSystem whatever the minimum, so a new name needs looking up.
IN_MACOS_11 = re.compile(
    r"""_+( Unwind_\w+ | tlv_(atexit|bootstrap) | DefaultRuneLocale | stderrp | error | abort
    | pthread_(atfork|create|detach|join|self|key_create|[gs]etspecific|mach_thread_np)
    | pthread_(cond|mutex|mutexattr)_[a-z]+ | sched_yield | sysconf | nanosleep | clock_gettime
    | dl(open|sym) | f(open|close|gets|putc|write) | (sn|sw|vf)printf | sscanf | strerror_r
    | (str|wcs)(len|cmp|r?chr|to(d|f|ld|u?ll?)) | w?mem(chr|cmp|cpy|move|set) | memset_pattern16
    | bzero | (m|c|re|aligned_)alloc | posix_memalign | free | chkstk_darwin
    | (sin|cos|exp|log|pow|fmod|frexp|floor|ceil|sqrt)f? ) | dyld_stub_binder""",
    re.VERBOSE,
)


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
    binary, (_, major, minor, machine) = extension_in(wheel), platform.split("_", 3)
    assert binary.header.cpu_type.name == machine.upper(), binary.header.cpu_type
    assert binary.build_version.platform.name == "MACOS", binary.build_version.platform
    assert binary.build_version.minos == [int(major), int(minor), 0], binary.build_version.minos
    assert binary.has_code_signature or machine != "arm64", "it would not load unsigned"
    libraries = [x.name for x in binary.libraries if x.command.name != "ID_DYLIB"]
    assert libraries == ["/usr/lib/libSystem.B.dylib"], libraries
    assert "_PyInit__native" in [x.name for x in binary.exported_symbols]
    # The link leaves Python's symbols undefined, and so would let any other pass unseen.
    others = [x for x in binary.imported_symbols if not x.name.lstrip("_").startswith("Py")]
    unknown = [
        x.name for x in others if x.library_ordinal != 1 or not IN_MACOS_11.fullmatch(x.name)
    ]
    assert others, "the symbols were not read"
    assert not unknown, f"are these in macOS 11? {unknown}"
