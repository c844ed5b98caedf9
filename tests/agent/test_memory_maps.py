"""Checkpoints and outputs that a job writes through a memory map, as `numpy.memmap` does."""

import contextlib
import hashlib
import mmap
import time
from types import SimpleNamespace

import pytest

from dispatcher.agent.base.safe_files import SafePath
from dispatcher.agent.data import open_files
from dispatcher.agent.data.checkpoint_directory import CheckpointDirectory
from dispatcher.agent.data.old_files import PlacedFile, find_old_files
from dispatcher.agent.data.view import JobView
from dispatcher.agent.spec import PROJECT_PATH
from tests.support.file_systems import on_each_file_system

where_leases_work = pytest.mark.parametrize(
    "mounted", ["disk", "tmpfs", "overlay on disk", "overlay on tmpfs"], indirect=True
)


@pytest.fixture
def view(mounted):
    return JobView("/work", {"/work": SafePath(str(mounted))}, on_host=False)


@pytest.fixture
def state(mounted):
    (mounted / "state").write_bytes(b"0000")
    return mounted / "state"


@contextlib.contextmanager
def mapped(path):
    """A map whose page has been read, so that on tmpfs not even the first write sets a time."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        assert mapping[:]
        yield mapping


def tick():
    time.sleep(0.05)  # Files' times go by a clock that ticks every few milliseconds.


@pytest.fixture
def look(view, monkeypatch):
    """Watch the checkpoint some seconds after the last look, and sort its open files."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(open_files, "time", clock)
    directory = CheckpointDirectory(view, ".")
    watcher = open_files.OpenFiles(directory, every=600)

    def after(seconds):
        clock.now += seconds
        watcher.observe(scan := directory.scan(running=True))
        tick()
        kinds = watcher.classify(scan, {})
        return {name: kind for kind, names in kinds._asdict().items() for name in names}

    return after


@where_leases_work
def test_a_mapped_file_is_saved_only_once_the_job_has_gone_on_without_it(state, look):
    tick()
    with mapped(state) as mapping:
        for step in b"12", b"34", b"56":
            mapping[:2] = step
            state.with_name("counter").write_bytes(step)
            mapping[2:] = step
            assert look(open_files.LOG_AGE) == {"state": "doubtful"}
        # It may have paused in the middle of an update.
        assert look(open_files.LOG_AGE) == {"state": "doubtful"}
        state.with_name("counter").write_bytes(b"78")
        assert look(1) == {"state": "logs"}


@where_leases_work
def test_a_file_that_has_grown_once_and_is_now_rewritten_is_not_taken_for_a_log(state, look):
    with state.open("ab", buffering=0) as file:
        look(0)
        file.write(b"0000")
        with mapped(state) as mapping:
            mapping[4:6] = b"11"
            look(1)
            look(1)
            mapping[4:6] = b"22"
            assert look(open_files.LOG_AGE) == {"state": "doubtful"}


def test_a_log_that_was_once_rewritten_is_a_log_again_when_it_grows(state, look):
    with state.open("r+b", buffering=0) as file:
        look(0)
        file.write(b"1111")
        look(1)
        file.write(b"2222")
        assert look(open_files.LOG_AGE) == {"state": "logs"}


@where_leases_work
def test_a_file_that_is_older_than_its_counter_is_never_left_out_of_a_save(state, look):
    tick()
    state.with_name("counter").write_text("1")
    with mapped(state) as mapping, state.with_name("next").open("w"):
        state.touch()
        mapping[:2] = b"11"
        look(0)
        assert look(open_files.LOG_AGE) == {"state": "doubtful", "next": "stalled"}


@on_each_file_system
def test_a_restored_file_that_was_changed_through_a_map_is_new(state, view):
    directory = CheckpointDirectory(view, ".")
    restored = directory.scan(running=False).stamps()
    tick()
    with mapped(state) as mapping:
        assert directory.scan(running=False).stamps() == restored
        mapping[:] = b"1111"
    assert directory.scan(running=False).stamps() != restored


@on_each_file_system
def test_a_projects_file_that_was_changed_through_a_map_is_a_result(state, view):
    output = {"path": "state", "optional": False, "exclude": []}
    placed = {"/work/state": PlacedFile(True, ((hashlib.sha256(b"0000").hexdigest(), 4),))}
    data = {"inputs": [{"path": PROJECT_PATH}], "outputs": [output]}
    old = find_old_files(view, data, placed, lambda: None)["state"]
    entries = {"": view.find("state")}
    tick()
    with mapped(state) as mapping:
        assert old.without_unchanged(entries, lambda: None) == {}
        mapping[:] = b"1111"
    assert old.without_unchanged(entries, lambda: None) == entries
