"""The extras whose packages have no wheel for this machine. It needs only the standard library.

As a script it prints those of the given extras that can be installed, and says why the rest cannot.
"""

import platform
import sys


def without_wheels(system=sys.platform, machine=None, libc=None):
    """Each such extra, with the reason."""
    machine, (name, version) = machine or platform.machine(), libc or platform.libc_ver()
    if system == "darwin" and machine == "x86_64":
        return {x.lower(): f"{x} has no wheel for Intel Macs" for x in ("MLX", "JAX")}
    if name == "glibc" and tuple(map(int, version.split(".")[:2])) < (2, 35):
        return {"mlx": f"MLX's wheels need glibc 2.35, and this is {version}"}
    return {}


if __name__ == "__main__":
    asked, reasons = sys.argv[1].split(","), without_wheels()
    for extra in filter(reasons.get, asked):
        print(f"{reasons[extra]}, so its parts are skipped.", file=sys.stderr)
    print(",".join(extra for extra in asked if extra not in reasons))
