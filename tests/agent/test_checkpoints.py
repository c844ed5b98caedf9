import io
import tarfile

import pytest

from tests.support.system import gate, oldest_python

IDLE = "while :; do sleep 0.05; done"


def checkpoint(every=3600, restore=True):
    return {"path": "state", "every": every, "restore": restore}


def contents(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isreg()}


def preempt(runs, notice):
    runs.agent.line()
    notice.touch()
    result = runs.agent.result()
    notice.unlink()
    assert result["outcome"] == "preempted"
    return result


@pytest.mark.parametrize("under", [None, "docker"], indirect=True)
def test_a_job_that_is_preempted_twice_finishes_from_its_checkpoints(new_runs, daemon, notice):
    runs = new_runs(python=oldest_python())
    save = "mkdir -p state/d; echo step >>state/d/n; ln -sf d/n state/last; exit 0"
    for _ in range(2):
        runs.start(f"trap '{save}' TERM; echo ready; {IDLE}", checkpoint=checkpoint())
        preempt(runs, notice)
    assert runs("cat state/last", checkpoint=checkpoint())["stdout"] == "step\nstep\n"
    assert runs("ls -A state", checkpoint=checkpoint(restore=False))["stdout"] == ""
    assert len(daemon.checkpoints) == 2


def test_it_is_saved_while_the_job_runs_but_not_empty_unchanged_or_half_written(runs, daemon):
    script = "sleep 0.2; exec 3>state/f; echo half >&3; sleep 0.3; echo whole >&3; exec 3>&-; "
    script += f"{gate(daemon.shared / 'go')}; sleep 0.3; echo next >next; mv next state/f; {IDLE}"
    runs.start(script, checkpoint=checkpoint(0.05))
    runs.agent.until(lambda: daemon.checkpoints)
    (daemon.shared / "go").touch()
    runs.agent.until(lambda: len(daemon.checkpoints) == 2)
    assert list(map(contents, daemon.checkpoints)) == [{"f": b"half\nwhole\n"}, {"f": b"next\n"}]


@pytest.mark.parametrize(
    ("script", "saved"),
    [
        ("echo whole >state/f", True),
        ("exec 3>state/f; echo half >&3", False),
        ("trap 'exec 3>state/f; echo half >&3' TERM", False),
        ("trap 'echo whole >state/f' TERM", True),
    ],
)
def test_what_a_signal_caught_half_written_is_not_saved(new_runs, daemon, notice, script, saved):
    runs = new_runs(tuned={"stopping.CHECKPOINT_GRACE": 0.6})
    runs.start(f"{script}; echo ready; {IDLE}", checkpoint=checkpoint())
    result = preempt(runs, notice)
    assert list(map(contents, daemon.checkpoints)) == [{"f": b"whole\n"}] * saved
    assert ("dispatcher: The checkpoint state was not saved" in result["stderr"]) != saved


def test_a_save_that_fails_is_mentioned_once_and_fails_nothing(runs, daemon):
    daemon.replies["stage"] += [{"error": "s3://state is not writable."}] * 3
    runs.start(f"touch state/f; {gate(daemon.shared / 'go')}", checkpoint=checkpoint(0.05))
    runs.agent.until(lambda: daemon.checkpoints)
    (daemon.shared / "go").touch()
    result = runs.agent.result()
    assert result["outcome"] == "succeeded"
    assert result["stderr"] == "dispatcher: s3://state is not writable.\n"


@pytest.mark.parametrize("name", ["link/escaped", "../../../../../../escaped"])
def test_an_archive_puts_nothing_outside_its_directory(runs, daemon, tmp_path, name):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo(name))
    daemon.checkpoints.append(archive.getvalue())
    result = runs("true", checkpoint=checkpoint())
    assert result["outcome"] == "setup_failed"
    assert "The checkpoint state could not be restored" in result["message"]
    assert not list(tmp_path.rglob("escaped"))
