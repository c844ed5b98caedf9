"""A request's long work gives way to the event loop, and stops once it is cancelled."""

import asyncio
import threading

import pytest

from dispatcher.cancellation import Abandoned, Cancellation
from dispatcher.model import arrays
from dispatcher.web import giving_way


async def test_filling_an_array_waits_for_the_event_loops_turn(monkeypatch):
    monkeypatch.setattr(giving_way, "SLICE", 0)
    monkeypatch.setattr(giving_way, "_LONGEST_PAUSE", None)
    loop, cancellation = asyncio.get_running_loop(), Cancellation(giving_way.GiveWay())

    def work():
        for element in arrays.elements(100):
            served = threading.Event()
            loop.call_soon_threadsafe(served.set)
            arrays.fill("{{index}}", element)
            assert served.is_set()
        cancellation.cancel()
        arrays.fill("{{index}}", element)

    with pytest.raises(Abandoned):
        await asyncio.to_thread(cancellation.run, work)
