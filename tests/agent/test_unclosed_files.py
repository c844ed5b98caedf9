"""What inotify and a file's times show of whether it is still open for writing."""

import mmap
import os
import time

import pytest

from dispatcher.agent.data import unclosed_files


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/old").write_bytes(b"0000")
    return tmp_path / "state"


@pytest.fixture
def unclosed():
    return unclosed_files.UnclosedFiles(is_needed=True)


@pytest.fixture
def open_now(folder, unclosed):
    def scan():
        with unclosed.scanning():
            watch = unclosed.watch(str(folder))
            statuses = {path.name: path.stat() for path in folder.iterdir()}
            found = {
                name
                for name, status in statuses.items()
                if unclosed.is_open(watch, name, status, (status.st_size, status.st_mtime_ns))
            }
        time.sleep(0.05)  # Files' times go by a clock that ticks every few milliseconds.
        return found

    assert scan() == unclosed.unknown() == {"old"}
    unclosed.mark_closed({"old"})
    assert scan() == set()
    return scan


def test_a_mapped_file_is_open_from_its_first_write_until_it_is_unmapped(folder, open_now):
    with (folder / "old").open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    mapping[:] = b"1111"
    assert open_now() == open_now() == {"old"}
    mapping.close()
    assert open_now() == set()


def test_a_file_that_was_closed_and_at_once_opened_again_is_open(folder, open_now):
    (folder / "old").write_text("whole")
    with (folder / "old").open("wb", buffering=0) as file:
        file.write(b"half")
        assert open_now() == open_now() == {"old"}


def test_a_new_file_stays_open_once_it_has_changed(folder, open_now):
    with (folder / "new").open("wb", buffering=0) as file:
        assert open_now() == {"new"}
        file.write(b"half")
        assert open_now() == open_now() == {"new"}
    assert open_now() == set()


def test_files_that_were_written_renamed_or_touched_are_not_open(folder, open_now):
    (folder / "written").write_text("whole")
    (outside := folder.parent / "outside").write_text("whole")
    outside.rename(folder / "renamed")
    os.utime(folder / "old", (1, 1))
    assert open_now() == set()


def test_a_file_that_is_linked_into_place_is_open_until_it_is_seen_closed(
    folder, open_now, unclosed
):
    with (folder / "partial").open("wb", buffering=0) as file:
        open_now()
        file.write(b"whole")
        open_now()
    os.link(folder / "partial", folder / "model")
    os.unlink(folder / "partial")
    assert open_now() == open_now() == unclosed.unknown() == {"model"}
    unclosed.mark_closed({"model"})
    assert open_now() == set()
