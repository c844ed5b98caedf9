"""Variants and models on which an app has only ever failed. They are passed over for a while."""

from collections.abc import Mapping

from dispatcher.model.records import Attempt
from dispatcher.model.shape import DEFAULT_VARIANT, Shape
from dispatcher.model.states import Outcome
from dispatcher.planner.speeds import Speeds

FAILURES = 3
"""Or one, in a trial."""
FIRST_PAUSE, LONGEST_PAUSE = 3600.0, 7 * 86400.0

_Key = tuple[str, str | None]
"""A variant, and a model or else all."""


class Duds:
    def __init__(self) -> None:
        self._apps: dict[str, dict[_Key, tuple[int, float]]] = {}
        """How often each has failed, and until when it is passed over."""

    def note(self, attempt: Attempt, speeds: Mapping[str, Speeds], now: float) -> None:
        app, variant = attempt.shape.app or "", attempt.variant
        if attempt.outcome is Outcome.SUCCEEDED:
            for model in (None, attempt.model) if app in self._apps else ():
                self._apps[app].pop((variant, model), None)
        elif app and attempt.outcome in (Outcome.FAILED, Outcome.SETUP_FAILED):
            worked = speeds[app].worked_on(variant) if app in speeds else []
            # While it has worked nowhere, the model is not to blame.
            if attempt.model not in worked and (worked or variant != DEFAULT_VARIANT):
                records = self._apps.setdefault(app, {})
                key = variant, attempt.model if worked else None
                count = records.get(key, (0, 0))[0] + (FAILURES if attempt.trial else 1)
                pause = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(count - FAILURES, 16))
                records[key] = count, now + pause if count >= FAILURES else 0

    def has_any(self, app: str | None) -> bool:
        return bool(self._apps.get(app or ""))

    def until(self, shape: Shape, model: str) -> float:
        records = self._apps.get(shape.app or "", {})
        return max(records.get((shape.variant, each), (0, 0))[1] for each in (model, None))
