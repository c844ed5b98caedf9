"""The errors that a driver raises. Each says what the dispatcher should do next."""

from __future__ import annotations


class DriverError(Exception):
    """A failed driver call. Raise one of the subclasses, whose type gives the failure's scope."""


class RetryLater(DriverError):
    """The call was throttled or got no answer.

    The call may have taken effect. The dispatcher will repeat it with the same arguments.
    """


class NoCapacity(DriverError):
    """The cloud has no capacity for this offer at present. Nothing was launched."""


class QuotaExceeded(DriverError):
    """This launch would exceed its quota group's limit. Nothing was launched."""


class BadConfiguration(DriverError):
    """The call will fail until an operator changes something. Nothing was launched."""
