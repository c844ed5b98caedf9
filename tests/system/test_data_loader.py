"""Stopping real PyTorch while the workers of its DataLoader run."""

import pytest

from tests.support.system import lacking, until
from tests.system.test_torchrun import HOME

TRAIN = """
import os, signal, sys, time, torch

start_method, ending = sys.argv[1:]
stopping = []
if ending != "dies":
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
options = {"num_workers": 1, "multiprocessing_context": start_method}
batches = iter(torch.utils.data.DataLoader(range(10**6), **options))
next(batches)
print("training", flush=True)
while not stopping:
    time.sleep(0.1)
time.sleep(1)
for _ in range(10):  # More than were fetched ahead.
    next(batches)
print("saved", flush=True)
{"exits": sys.exit, "vanishes": os._exit}[ending](143)
"""


@pytest.mark.parametrize(
    ("start_method", "ending", "last_word"),
    [("fork", "exits", "saved"), ("forkserver", "vanishes", "saved"), ("fork", "dies", "training")],
)
def test_a_program_that_handles_term_keeps_its_workers_until_it_has_saved(
    serve, start_method, ending, last_word
):
    if not HOME.exists():
        lacking(f"PyTorch in {HOME}")
    daemon = serve({"pools": {"here": {"driver": "local", "allow_processes": True}}})
    id = daemon.submit(
        command=[f"{HOME}/bin/python", "-c", TRAIN, start_method, ending],
        resources={"memory": "2GiB"},
        stop_grace="1h",
    )
    until(lambda: b"training" in daemon.client.logs(id), timeout=200)

    daemon.client.cancel(ids=[id])

    until(lambda: daemon.client.job(id)["attempts"][0]["ended_at"])
    assert daemon.client.logs(id).decode().split()[-1] == last_word
    assert b"DataLoader worker" not in daemon.client.logs(id, "stderr")
