"""Garbage with cycles is collected in time, even if it has grown old or was frozen."""

import gc
import weakref

import pytest

from dispatcher.daemon.gc_tuning import COLLECT_INTERVAL, GcTuner


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def tuner():
    thresholds, tuner = gc.get_threshold(), GcTuner(now=0)
    with tuner.paused():
        yield tuner
    tuner.release()
    gc.set_threshold(*thresholds)


def test_old_garbage_goes_at_the_next_interval(tuner):
    tuner.collect_if_due(COLLECT_INTERVAL)
    cycle = Cycle()
    gc.collect()  # It is now in the oldest generation.
    alive = weakref.ref(cycle)
    del cycle
    tuner.collect_if_due(2 * COLLECT_INTERVAL - 1)
    assert alive()
    tuner.collect_if_due(2 * COLLECT_INTERVAL)
    assert not alive()


def test_garbage_that_was_frozen_with_a_long_queue_goes_once_that_is_short(tuner):
    alive = weakref.ref(Cycle())
    tuner.note_queue_size(100_000)
    tuner.collect_if_due(COLLECT_INTERVAL)
    assert alive()
    tuner.note_queue_size(0)
    tuner.collect_if_due(2 * COLLECT_INTERVAL)
    assert not alive()
