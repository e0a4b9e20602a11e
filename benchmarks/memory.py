"""Reading and steadying this process's memory."""

import ctypes
import platform
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from handing memory back, so that repeated calls do not pay for page faults."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def resident_bytes(*, peak: bool = False) -> int:
    """Linux only: the portable `ru_maxrss` starts at the parent's peak."""
    field = "VmHWM:" if peak else "VmRSS:"
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])
