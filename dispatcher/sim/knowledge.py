"""Planners to compare the real one with: one that is told every speed, and one that knows none."""

import math
from collections.abc import Iterable

from dispatcher.documents.apps import App
from dispatcher.model.hardware import Host
from dispatcher.model.shape import Shape
from dispatcher.planner.belief import Term
from dispatcher.planner.speeds import Speeds


class Certain(Speeds):
    """Takes an app's true speeds for known, and so neither learns nor tries anything."""

    def __init__(self, app: App, models: Iterable[str]) -> None:
        super().__init__()
        self._app, self._models = app, list(models) if app.true_speeds else []

    def slowness(self, shape: Shape, host: Host) -> float:
        return math.log(shape.speed / self._app.true_speed(shape, host))

    def estimate(self, shape: Shape, host: Host) -> float:
        return self.slowness(shape, host)

    def bears_on(self, shape: Shape) -> bool:
        return True

    def models(self, variant: str) -> list[str]:
        return self._models

    def doubt(self, shape: Shape, host: Host, rival: list[Term]) -> float:
        return 0

    def learn(self, shape: Shape, host: Host, log_seconds: float) -> None:
        pass
