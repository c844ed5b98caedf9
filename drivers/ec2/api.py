"""Calls AWS, and turns its failures into the contract's errors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from drivers.contract import BadConfiguration, DriverError, NoCapacity, QuotaExceeded, RetryLater
from drivers.ec2.options import Ec2Options

# The SDK's retries would hide the real error for minutes. The dispatcher does its own.
_CONFIG = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=60)

_ERRORS: dict[str, type[DriverError]] = {
    "RequestLimitExceeded": RetryLater,
    "Throttling": RetryLater,
    "ThrottlingException": RetryLater,
    "RequestExpired": RetryLater,
    # A group that we have just made may not be visible yet.
    "InvalidGroup.NotFound": RetryLater,
    "InsufficientInstanceCapacity": NoCapacity,
    "InsufficientCapacity": NoCapacity,
    "InsufficientVolumeCapacity": NoCapacity,
    "InsufficientFreeAddressesInSubnet": NoCapacity,
    "UnfulfillableCapacity": NoCapacity,
    "Unsupported": NoCapacity,
    "VcpuLimitExceeded": QuotaExceeded,
    "InstanceLimitExceeded": QuotaExceeded,
}


def code_of(error: DriverError) -> str | None:
    cause = error.__cause__
    return (
        cause.response["Error"].get("Code") if isinstance(cause, exceptions.ClientError) else None
    )


def tag_list(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def filters(wanted: dict[str, str]) -> list[dict[str, Any]]:
    return [{"Name": name, "Values": [value]} for name, value in wanted.items()]


class Api:
    def __init__(self, options: Ec2Options) -> None:
        self._options = options
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()

    def call(self, operation: str, service: str = "ec2", **parameters: Any) -> Any:
        with self._translating():
            return getattr(self._client(service), operation)(**parameters)

    def pages(self, operation: str, key: str, **parameters: Any) -> list[Any]:
        """The items under `key`, from every page."""
        with self._translating():
            pages = self._client("ec2").get_paginator(operation).paginate(**parameters)
            return [item for page in pages for item in page[key]]

    def _client(self, service: str) -> Any:
        with self._lock:  # Clients may be shared between threads, but not made in several.
            if service not in self._clients:
                options = self._options
                session = boto3.Session(region_name=options.region, profile_name=options.profile)
                # A client that found no credentials would never look again.
                if session.get_credentials() is None:
                    raise exceptions.NoCredentialsError
                self._clients[service] = session.client(
                    service, endpoint_url=options.endpoint_url, config=_CONFIG
                )
            return self._clients[service]

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
            ours = error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
            kind = _ERRORS.get(code, BadConfiguration if ours else RetryLater)
            raise kind(f"{error.operation_name}: {code}: {message[:500]}") from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise RetryLater(str(error)) from error
        except exceptions.NoCredentialsError as error:
            raise BadConfiguration(
                "no AWS credentials were found; give the daemon's host an instance role, "
                "or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or options.profile"
            ) from error
        except exceptions.BotoCoreError as error:
            raise BadConfiguration(str(error)) from error
