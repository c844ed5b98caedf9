"""Keeps glibc's allocator from holding memory that the daemon has freed.

Other C libraries lack these calls, and need neither.
"""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """Have all threads allocate from one arena. Call this before any thread starts.

    Each would otherwise keep as much as its largest request ever took. Python's lock already lets
    only one of them run at a time.
    """
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Give the heap's free pages back to the system."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
