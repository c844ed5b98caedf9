"""What the fleet needs from the rest of the daemon."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from dispatcher.core.events import Event
from dispatcher.store.history import History
from dispatcher.store.logs import LogStorage
from dispatcher.store.store import Identity


@dataclass(frozen=True, slots=True)
class Services:
    identity: Identity
    history: History
    logs: LogStorage
    tell: Callable[[Event], None]
    """Hands the core an event."""
    ask: Callable[[Event], Awaitable[object]]
    """The same, and waits until it is committed."""
    log_grew: Callable[[str], None]
