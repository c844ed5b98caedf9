"""Stopping real PyTorch while the workers of its DataLoader run."""

import pytest

from tests.support.system import lacking, until
from tests.system.test_torchrun import HOME

TRAIN = """
import os, signal, sys, time, torch

stopping = []
if sys.argv[1] == "saves":
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
for batch in torch.utils.data.DataLoader(range(10**6), num_workers=2):
    if batch == 2:
        print("training", flush=True)
    time.sleep(0.1)
    if stopping:
        time.sleep(1)  # The rest of a step, in which a worker's death would raise an error.
        print("saved", flush=True)
        sys.exit(143)
"""


@pytest.mark.parametrize(("kind", "last_word"), [("saves", "saved"), ("dies", "training")])
def test_a_program_that_handles_term_keeps_its_workers_until_it_has_saved(serve, kind, last_word):
    if not HOME.exists():
        lacking(f"PyTorch in {HOME}")
    daemon = serve({"pools": {"here": {"driver": "local", "allow_processes": True}}})
    id = daemon.submit(
        command=[f"{HOME}/bin/python", "-c", TRAIN, kind],
        resources={"memory": "2GiB"},
        stop_grace="1h",
    )
    until(lambda: b"training" in daemon.client.logs(id), timeout=200)

    daemon.client.cancel(ids=[id])

    until(lambda: daemon.client.job(id)["attempts"][0]["ended_at"])
    assert daemon.client.logs(id).decode().split()[-1] == last_word
    assert b"DataLoader worker" not in daemon.client.logs(id, "stderr")
