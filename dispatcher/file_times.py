"""Makes a file's times a reliable sign of whether its bytes have changed."""

import ctypes
import os
import time

_LIBC = ctypes.CDLL(None)
_WRITE_AND_WAIT = 7
_MAY_BE_UNFLUSHED = 300.0
"""The seconds after a change in which pages may not have been written back. Linux's default is
about 35."""


def may_hide_writes(status: os.stat_result) -> bool:
    """Return whether the file changed so recently that it could change again and keep its times.

    A write through a memory map, as by `numpy.memmap`, sets the times only if its page was clean.
    """
    return time.time() - status.st_ctime < _MAY_BE_UNFLUSHED


def reveal_writes(descriptor: int) -> None:
    """Write the file's dirty pages back, so that any later write sets its times.

    Unlike `fsync`, this costs nothing if there are none. It does nothing on tmpfs or overlayfs.
    """
    if hasattr(_LIBC, "sync_file_range"):
        whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
        _LIBC.sync_file_range(descriptor, *whole_file, _WRITE_AND_WAIT)
