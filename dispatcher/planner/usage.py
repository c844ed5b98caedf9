"""What each app has at once, against the operator's limits."""

from collections.abc import Mapping

from dispatcher.model.rules import Limits
from dispatcher.model.shape import WHOLE_GPU, Shape
from dispatcher.model.units import MILLICPUS

_KEYS = "containers", "cpus", "gpus"
_SCALES = 1, MILLICPUS, WHOLE_GPU


def _amounts(shape: Shape) -> tuple[int, int, int]:
    return 1, shape.millicpus, shape.gpu_share


class Tally:
    def __init__(self) -> None:
        self._apps: dict[str, tuple[int, ...]] = {}
        self.eased: set[str] = set()
        """The apps that have given something back, until the planner has seen that."""

    def of(self, app: str) -> tuple[int, ...]:
        return self._apps.get(app, (0, 0, 0))

    def add(self, shape: Shape, sign: int = 1) -> None:
        if app := shape.app:
            pairs = zip(self.of(app), _amounts(shape), strict=True)
            self._apps[app] = tuple(has + sign * more for has, more in pairs)
            if not self._apps[app][0]:
                del self._apps[app]
            if sign < 0:
                self.eased.add(app)


def limit_met(shape: Shape, limits: Mapping[str, Limits], *tallies: Tally) -> str | None:
    """The limit that one more such container would pass, in words."""
    if not shape.app or (limit := limits.get(shape.app)) is None:
        return None
    for index, (key, scale, more) in enumerate(zip(_KEYS, _SCALES, _amounts(shape), strict=True)):
        has, most = sum(tally.of(shape.app)[index] for tally in tallies), getattr(limit, key)
        if more and most is not None and has + more > round(most * scale):
            return (
                f"apps.{shape.app}.limits.{key} is {most:g}"
                + f", with {has / scale:g} in use" * bool(has)
            )
    return None


def beyond_limit(shape: Shape, limits: Mapping[str, Limits]) -> str | None:
    """A limit of 0 only holds work back, so that an operator can pause an app."""
    met = limit_met(shape, limits)
    return f"needs more than its app may have: {met}" if met and not met.endswith(" is 0") else None
