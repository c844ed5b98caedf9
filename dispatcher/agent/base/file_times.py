"""Makes a file's times a reliable sign of whether its bytes have changed, where that can be done.

A write through a memory map, as by `numpy.memmap`, sets the times only if its page was clean.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import struct
import time

_LIBC = ctypes.CDLL(None)
_TMPFS, _RAMFS, _OVERLAYFS = 0x01021994, 0x858458F6, 0x794C7630
_FS_IOC_FIEMAP = 0xC020660B
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_WRITE_AND_WAIT = 7
_MAY_BE_DIRTY = 300.0
"""The seconds after a change in which pages may not have been written back. Linux's default is
about 35."""


def are_reliable(descriptor: int) -> bool:
    """Return whether a regular file's times can show every write.

    They cannot if the file is kept only in memory, since none of its pages is then ever clean.
    """
    file_system = _file_system(descriptor)
    if file_system == _OVERLAYFS:
        return _is_on_a_disk(descriptor)
    return file_system not in (_TMPFS, _RAMFS)


def may_be_dirty(status: os.stat_result) -> bool:
    """Return whether the file changed so recently that some of its pages may still be dirty."""
    return time.time() - status.st_ctime < _MAY_BE_DIRTY


def write_back(descriptor: int) -> None:
    """Write the file's dirty pages back, so that any later write sets its times.

    Unlike `fsync`, `sync_file_range` costs nothing if there are none, but overlayfs ignores it.
    """
    if hasattr(_LIBC, "sync_file_range") and _file_system(descriptor) != _OVERLAYFS:
        whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
        _LIBC.sync_file_range(descriptor, *whole_file, _WRITE_AND_WAIT)
    else:
        os.fsync(descriptor)


def birth_time_ns(descriptor: int) -> int | None:
    """Return when the file was created, or None if its file system does not record that."""
    if not hasattr(_LIBC, "statx"):
        return None
    fields = ctypes.create_string_buffer(256)
    _LIBC.statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, fields)
    known, seconds, nanoseconds = struct.unpack_from("=I76xqI", fields)
    return seconds * 10**9 + nanoseconds if known & _STATX_BTIME else None


def _is_on_a_disk(descriptor: int) -> bool:
    """Return whether the file's blocks can be listed, which overlayfs asks of the file's layer."""
    count_in_first_byte = struct.pack("=QQ16x", 0, 1)
    try:
        with open(f"/proc/self/fd/{descriptor}", "rb") as file:  # It may have been only `O_PATH`.
            fcntl.ioctl(file, _FS_IOC_FIEMAP, count_in_first_byte)
    except OSError:
        return False
    return True


def _file_system(descriptor: int) -> int:
    """Return `f_type`, the first field of `struct statfs`."""
    fields = (ctypes.c_long * 512)()
    _LIBC.fstatfs(descriptor, fields)
    return int(fields[0])
