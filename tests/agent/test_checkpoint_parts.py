"""Which version of a path each rank of a gang is restored with."""

import itertools
import subprocess

import pytest

from dispatcher.agent.base.failures import Failure
from dispatcher.agent.base.safe_files import SafePath
from dispatcher.agent.data import layout
from dispatcher.agent.data.checkpoint_directory import CheckpointDirectory
from dispatcher.agent.data.checkpoint_parts import Authorship


@pytest.fixture
def run(tmp_path):
    """Return a function that restores three ranks, runs a script on each, and saves them all.

    It returns what each rank was restored with.
    """
    saved, numbers = {}, itertools.count()

    def once(*scripts):
        before, found = dict(saved), []
        saved.clear()
        for rank, script in enumerate(scripts or [""] * 3):
            home = tmp_path / str(next(numbers))
            (top := home / "saved").mkdir(parents=True)
            directory = CheckpointDirectory(layout.on_host(home, {"workdir": str(home)}), "saved")
            for writer, data in before.items():
                (home / str(writer)).write_bytes(data)
            authorship = Authorship(rank)
            parts = {writer: SafePath(str(home)).below(str(writer)) for writer in before}
            authorship.restore(parts, directory.safe_path, lambda: None)
            authorship.at_start = directory.scan(running=False)
            files = (each for each in top.rglob("*") if each.is_file())
            found.append({str(each.relative_to(top)): each.read_text().strip() for each in files})
            subprocess.run(["sh", "-ec", script], cwd=top, check=True)
            if not (part := authorship.part_of(directory.scan(running=False))).is_empty:
                archive = SafePath(str(home)).below("part")
                directory.pack(archive, part.items, set(), lambda: None, part.note())
                saved[rank] = (home / "part").read_bytes()
        return found

    once.saved = saved
    return once


def test_a_rank_that_did_not_write_a_path_gets_the_lowest_writers(run):
    run("", "echo 1 >rng", "echo 2 >rng")
    for _ in range(2):
        assert run() == [{"rng": "1"}, {"rng": "1"}, {"rng": "2"}]
        assert run.saved.keys() == {1, 2}


def test_a_rank_that_only_deletes_a_file_deletes_it_for_all_and_for_good(run):
    run("echo 0 | tee a >b", "echo 1 >a", "")
    run("", "", "rm a")
    assert run() == run() == [{"b": "0"}] * 3


def test_a_new_file_outlasts_the_pruning_of_its_directory(run):
    run("mkdir d; echo old >d/old", "", "")
    run("rm -r d", "echo new >d/new", "")
    assert run() == [{"d/new": "new"}] * 3


def test_a_path_may_be_a_file_on_one_rank_and_a_directory_on_another(run):
    run("echo 0 >a", "mkdir a; echo 1 >a/b", "")
    assert run() == run() == [{"a": "0"}, {"a/b": "1"}, {"a": "0"}]


def test_a_damaged_part_is_refused(run):
    run.saved[0] = b"not a tar file"
    with pytest.raises(Failure, match="damaged"):
        run()
