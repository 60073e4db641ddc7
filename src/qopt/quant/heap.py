"""Give freed memory back to the system."""

import ctypes
import sys


def release_freed() -> None:
    """glibc keeps the gaps between long-lived arrays, which can double a process's size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
