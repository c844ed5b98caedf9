"""Which of a container's processes get TERM."""

import subprocess

from dispatcher.agent.runner.termination import Termination


def test_a_writer_that_starts_after_the_last_look_at_the_files_is_not_cut_off():
    writer = "sh -c 'echo half; read rest <&3; echo $rest'"
    launcher = f"exec 3<&0; trap 'wait; exit' TERM; echo ready; read go; {writer} & wait"
    init = ["sh", "-c", 'sh -c "$0"; :', launcher]
    with subprocess.Popen(init, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        assert job.stdout.readline() == b"ready\n"

        def start_writer(pids, is_paused):
            job.stdin.write(b"go\n")
            assert job.stdout.readline() == b"half\n"

        assert Termination().begin(job.pid, start_writer)
        assert job.communicate(b"rest\n")[0] == b"rest\n"
