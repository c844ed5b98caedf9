"""Saving and restoring a job's checkpoint directory."""

import contextlib
import io
import sqlite3
import sys
import tarfile

import pytest

from dispatcher.agent.data.checkpoint_directory import QUIET_SECONDS
from tests.support.system import barrier, oldest_python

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
        assert preempt(runs, notice)["checkpoint_saved"] is True
    runs.start(f"echo ready; {IDLE}", checkpoint=checkpoint())
    assert preempt(runs, notice)["checkpoint_saved"] is False
    assert runs("cat state/last", checkpoint=checkpoint())["stdout"] == "step\nstep\n"
    assert runs("ls -A state", checkpoint=checkpoint(restore=False))["stdout"] == ""
    assert len(daemon.checkpoints) == 2


def test_it_is_saved_while_the_job_runs_but_not_empty_unchanged_or_half_written(runs, daemon):
    script = "sleep 0.2; exec 3>state/f; echo half >&3; sleep 0.3; echo whole >&3; exec 3>&-; "
    script += (
        f"{barrier(daemon.shared / 'go')}; sleep 0.3; echo next >next; mv next state/f; {IDLE}"
    )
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
    runs = new_runs(tuned={"supervisor.stopping.CHECKPOINT_GRACE": 0.6})
    runs.start(f"{script}; echo ready; {IDLE}", checkpoint=checkpoint())
    result = preempt(runs, notice)
    assert list(map(contents, daemon.checkpoints)) == ([{"f": b"whole\n"}] if saved else [])
    assert ("dispatcher: The checkpoint state was not saved" in result["stderr"]) != saved


def test_a_save_that_fails_is_mentioned_once_and_fails_nothing(runs, daemon):
    daemon.replies["stage"] += [{"error": "s3://state is not writable."}] * 3
    runs.start(f"touch state/f; {barrier(daemon.shared / 'go')}", checkpoint=checkpoint(0.05))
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


SAVES_ON_TERM = f"trap 'sleep 0.5; echo saved >state/f; exit 0' TERM; echo ready; {IDLE}"


def stopped(runs):
    runs.agent.line()
    runs.agent.send("stop", attempt=runs.attempt)
    return runs.agent.result()


under_each_runner = pytest.mark.parametrize(
    ("under", "any_runs"),
    [
        (None, "root"),
        ("docker", "root"),
        ("docker", "unprivileged"),
        ("podman", "root"),
        ("apptainer", "root"),
    ],
    indirect=True,
)


@under_each_runner
def test_a_program_below_a_shell_and_in_its_own_session_saves_when_cancelled(any_runs, daemon):
    script = 'setsid sh -c "$TRAINER"; echo "the shell went on"'
    any_runs.start(script, {"env": {"TRAINER": SAVES_ON_TERM}}, checkpoint=checkpoint())
    result = stopped(any_runs)
    assert (result["outcome"], result["stdout"]) == ("cancelled", "ready\n")
    assert list(map(contents, daemon.checkpoints)) == [{"f": b"saved\n"}]


@under_each_runner
def test_files_finished_just_before_term_are_not_taken_for_a_save_on_term(any_runs, daemon):
    script = "cd state; touch -d @0 a; exec 3>f; echo half >&3; echo ready; "
    script += "while :; do i=$((i+1)); ln a $i; done"
    any_runs.start(script, checkpoint=checkpoint())
    assert "was stopped while it had f open for writing" in stopped(any_runs)["stderr"]
    assert daemon.checkpoints == []


@under_each_runner
def test_a_job_that_keeps_renaming_whole_files_into_place_is_saved_at_its_stop(any_runs, daemon):
    script = "cd state; echo whole >a; touch -d @0 a; echo ready; while :; do mv a b; mv b a; done"
    any_runs.start(script, checkpoint=checkpoint())
    stopped(any_runs)
    assert list(contents(daemon.checkpoints[-1]).values()) == [b"whole\n"]


@under_each_runner
@pytest.mark.parametrize(
    ("handler", "saved"), [(":", []), ("trap 'echo rest >&3; exit' TERM", [{"f": b"half\nrest\n"}])]
)
@pytest.mark.parametrize("code", [0, 1])
def test_a_launcher_that_exits_by_itself_does_not_vouch_for_a_killed_writer(
    any_runs, daemon, handler, saved, code
):
    writer = f"{handler}; exec 3>state/f; echo half >&3; echo ready; {IDLE}"
    launcher = f"trap 'wait; exit {code}' TERM; sh -c \"$WRITER\" & wait"
    any_runs.start(launcher, {"env": {"WRITER": writer}}, checkpoint=checkpoint())
    assert stopped(any_runs)["exit_code"] == code
    assert list(map(contents, daemon.checkpoints)) == saved


@pytest.mark.parametrize(
    ("under", "any_runs"), [(None, "root"), ("docker", "unprivileged")], indirect=True
)
@pytest.mark.parametrize(
    ("writer", "is_saved"),
    [
        ("exec 3>state/f; echo half >&3; echo ready; sleep 600", False),
        ("exec 3>>state/f; echo line >&3; echo ready; sleep 600", True),
        ("(echo ready; sleep 600) | tee state/f", True),
        ("trap exit TERM; exec 3>state/f; (echo half >&3; echo ready; sleep 600)", False),
        ("trap exit TERM; exec 3>state/f; echo whole >&3; sleep 600 & echo ready; wait", True),
    ],
)
def test_a_save_on_term_is_lost_to_a_write_that_term_cuts_off_unless_that_is_a_log(
    any_runs, daemon, writer, is_saved
):
    launcher = "trap 'wait; echo saved >state/mine; exit 143' TERM; sh -c \"$WRITER\" & wait"
    any_runs.start(launcher, {"env": {"WRITER": writer}}, checkpoint=checkpoint())
    assert ("while it had f open" in stopped(any_runs)["stderr"]) != is_saved
    assert bool(daemon.checkpoints) == is_saved


@pytest.mark.parametrize(
    ("rest", "code", "is_saved"), [("1M", 143, False), ("1M", 0, True), ("80", 143, True)]
)
def test_a_job_that_adds_more_than_a_logs_lines_to_an_open_file_must_not_look_killed(
    runs, daemon, rest, code, is_saved
):
    go_on = f"head -c {rest} /dev/zero >&3; exec 3>state/second; echo more >&3; exit {code}"
    script = f"trap '{go_on}' TERM; exec 3>state/first; echo half >&3; echo ready; {IDLE}"
    runs.start(script, checkpoint=checkpoint())
    assert ("while it had first open" in stopped(runs)["stderr"]) != is_saved
    assert bool(daemon.checkpoints) == is_saved


def test_a_killed_process_that_wrote_only_through_a_map_has_left_its_file_unfinished(runs, daemon):
    writer = """if True:
        import mmap, os, time
        (mapping := mmap.mmap(3, 0))[:4] = b"half"
        os.mkdir("written")
        time.sleep(600)
    """
    script = "trap 'wait; exit 0' TERM; echo 00000000 >state/f; exec 3<>state/f; "
    script += f'{sys.executable} -B -c "$WRITER" & {barrier("written")}; echo ready; wait'
    runs.start(script, {"env": {"WRITER": writer}}, checkpoint=checkpoint())
    assert "while it had f open for writing" in stopped(runs)["stderr"]
    assert daemon.checkpoints == []


def test_a_python_program_with_threads_runs_its_handler(runs, daemon):
    program = """if True:
        import os, pathlib, signal, threading, time
        def save(*_):
            pathlib.Path("state/f").write_text("saved")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        threads = [threading.Thread(target=time.sleep, args=[600]) for _ in range(16)]
        for thread in threads:
            thread.start()
        threading.Timer(0.2, print, ["ready"], {"flush": True}).start()
        time.sleep(600)
    """
    for count in 1, 2, 3:
        step = {"env": {"PROGRAM": program}}
        state = checkpoint(restore=False)
        runs.start(f'exec {sys.executable} -c "$PROGRAM"', step, checkpoint=state)
        assert stopped(runs)["exit_code"] == 0
        assert len(daemon.checkpoints) == count


@pytest.mark.parametrize("under", ["docker"], indirect=True)
def test_another_users_private_file_is_saved_right_after_it_is_closed(unprivileged, daemon):
    script = "umask 077; echo whole >state/new; mv state/new state/f; sleep 0.1; echo ready"
    unprivileged.start(f"{script}; {IDLE}", checkpoint=checkpoint())
    stopped(unprivileged)
    assert list(map(contents, daemon.checkpoints)) == [{"f": b"whole\n"}]


@pytest.mark.parametrize("under", ["docker"], indirect=True)
def test_another_users_file_is_known_to_be_open_however_old_its_time(unprivileged, daemon):
    script = f"exec 3>state/f; echo half >&3; sleep {QUIET_SECONDS + 0.5}; echo ready; {IDLE}"
    unprivileged.start(script, checkpoint=checkpoint())
    assert "while it had f open for writing" in stopped(unprivileged)["stderr"]
    assert daemon.checkpoints == []


NEW_DIRECTORY = "sleep 0.5; mkdir state/d; echo whole >state/d/a; exec 3>state/d/f; echo half >&3"


@pytest.mark.parametrize("under", ["docker"], indirect=True)
@pytest.mark.parametrize(("close", "is_saved"), [(":", False), ("exec 3>&-", True)])
def test_another_users_stalled_write_in_a_new_directory_is_not_saved_at_a_stop(
    unprivileged, daemon, close, is_saved
):
    script = f"{NEW_DIRECTORY}; {close}; sleep {QUIET_SECONDS + 0.5}; echo ready; {IDLE}"
    unprivileged.start(script, checkpoint=checkpoint())
    assert ("while it had d/f open" in stopped(unprivileged)["stderr"]) != is_saved
    assert bool(daemon.checkpoints) == is_saved


@pytest.mark.parametrize("under", ["docker"], indirect=True)
def test_another_users_stalled_write_in_a_new_directory_is_left_out_of_a_periodic_save(
    unprivileged, daemon
):
    unprivileged.start(f"{NEW_DIRECTORY}; {IDLE}", checkpoint=checkpoint(3))
    unprivileged.agent.until(lambda: daemon.checkpoints)
    assert contents(daemon.checkpoints[0]) == {"d/a": b"whole\n"}


@under_each_runner
def test_a_data_loaders_worker_outlives_term_while_its_program_saves(any_runs):
    worker = "printf pt_data_worker >/proc/self/comm; echo ready; read batch <fifo; echo $batch"
    script = (
        "mkfifo fifo; exec 3<>fifo; trap 'echo saved >&3; wait; exit 143' TERM; "
        'sh -c "$WORKER" & wait'
    )
    any_runs.start(script, {"env": {"WORKER": worker}})
    assert stopped(any_runs)["stdout"] == "ready\nsaved\n"


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (f"trap 'echo saved >state/f; exit 143' TERM; {IDLE}", "timed_out"),
        (f"exec 3>state/log; trap 'echo saved >state/f; exit 143' TERM; {IDLE}", "timed_out"),
        ("echo saved >state/f; exit 1", "failed"),
        ("echo saved >state/f", "failed"),
    ],
)
def test_a_time_out_a_failure_and_a_missing_output_all_save(runs, daemon, script, outcome):
    result = runs(script, spec={"max_runtime": 1}, checkpoint=checkpoint(), outputs=["absent"])
    assert result["outcome"] == outcome
    assert contents(daemon.checkpoints[-1])["f"] == b"saved\n"


@pytest.mark.parametrize("log", ["exec 3>state/events; echo e >&3", "echo e >>state/events"])
def test_a_log_that_is_always_being_written_holds_up_no_save(runs, daemon, log):
    write = "echo e >&3" if "exec" in log else log
    script = f"{log}; head -c 20M /dev/zero >state/model; while :; do {write}; sleep 0.002; done"
    runs.start(script, checkpoint=checkpoint(0.3))
    runs.agent.until(lambda: daemon.checkpoints and "model" in contents(daemon.checkpoints[-1]))
    assert len(contents(daemon.checkpoints[-1])["model"]) == 20 * 2**20


def test_a_saved_file_that_is_rewritten_slowly_is_never_taken_for_a_log(runs, daemon):
    script = f"echo v1 >state/model; {barrier(daemon.shared / 'go')}; exec 3>state/model; "
    script += f"echo half of v2 >&3; echo 2 >state/step; sleep 1; echo rest >&3; exec 3>&-; {IDLE}"
    runs.start(script, checkpoint=checkpoint(0.05))
    runs.agent.until(lambda: daemon.checkpoints)
    (daemon.shared / "go").touch()
    runs.agent.until(lambda: len(daemon.checkpoints) == 2)
    assert contents(daemon.checkpoints[1]) == {"model": b"half of v2\nrest\n", "step": b"2\n"}


def test_directories_keep_their_times_so_the_newest_can_be_found(runs, daemon):
    script = "cd state; for n in 1 2 3; do mkdir $n; echo >$n/w; touch -d @$((4 - n))000 $n; done"
    runs(f"{script}; exit 1", checkpoint=checkpoint())
    assert runs("ls -t state", checkpoint=checkpoint())["stdout"].split() == ["1", "2", "3"]


def test_a_file_that_the_jobs_death_has_closed_never_replaces_a_good_save(runs, daemon):
    script = f"echo good >state/m; {barrier(daemon.shared / 'go')}; exec 3>state/m; echo half >&3; "
    runs.start(f"{script} echo ready; {IDLE}", checkpoint=checkpoint(0.01))
    runs.agent.until(lambda: daemon.checkpoints)
    (daemon.shared / "go").touch()
    assert stopped(runs)["outcome"] == "cancelled"
    assert list(map(contents, daemon.checkpoints)) == [{"m": b"good\n"}]


ROWS = "exec 3>>state/rows; while :; do i=$((i+1)); echo $i >&3; echo $i >n; mv n state/n"


def test_a_save_has_the_rows_of_an_open_file_that_its_counter_says_are_done(runs, daemon):
    runs.start(f"{ROWS}; sleep 0.2; done", checkpoint=checkpoint(0.3))
    runs.agent.until(lambda: daemon.checkpoints)
    saved = contents(daemon.checkpoints[0])
    assert saved["n"] in saved["rows"].splitlines(keepends=True)


def test_an_open_log_does_not_cost_the_save_at_a_stop_that_comes_before_any_other(new_runs, daemon):
    runs = new_runs(tuned={"data.open_files.LOG_AGE": 0.5})
    script = f"{ROWS}; sleep 0.2; [ $i = 20 ] && break; done; echo ready; {IDLE}"
    runs.start(script, checkpoint=checkpoint())
    stopped(runs)
    (saved,) = map(contents, daemon.checkpoints)
    assert saved["n"] == saved["rows"][-3:] == b"20\n"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_that_stays_open_is_saved_again_and_again(runs, daemon, tmp_path, journal):
    program = f"""if True:
        import sqlite3, time
        db = sqlite3.connect("state/db", isolation_level=None)
        db.executescript("pragma journal_mode = {journal}; create table trials (n)")
        while db.execute("insert into trials values (1)"):
            time.sleep(0.3)
    """
    step = {"env": {"PROGRAM": program}}
    runs.start(f'{sys.executable} -c "$PROGRAM"', step, checkpoint=checkpoint(0.2))
    runs.agent.until(lambda: len(daemon.checkpoints) >= 2)
    (copy := tmp_path / "copy").mkdir()
    for name, content in contents(daemon.checkpoints[1]).items():
        (copy / name).write_bytes(content)
    with contextlib.closing(sqlite3.connect(copy / "db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert db.execute("select count(*) from trials").fetchone()[0] > 1
