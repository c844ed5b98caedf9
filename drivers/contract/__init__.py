"""The interface that a driver implements, and the values that it exchanges with the dispatcher.

A driver is a class registered under the entry point group `dispatcher.drivers`. Its methods block;
the dispatcher calls them in threads, possibly several at once. Sizes are in bytes, and prices are
in dollars per hour.
"""

from drivers.contract.capabilities import (
    Finding,
    HasCatalog,
    HasConsole,
    HasOpenings,
    HasPreflight,
    HasQuotaAccount,
    HasRegion,
    HasResources,
    Resource,
)
from drivers.contract.driver import Driver, DriverOptions, PoolContext
from drivers.contract.errors import (
    BadConfiguration,
    DriverError,
    NoCapacity,
    QuotaExceeded,
    RetryLater,
)
from drivers.contract.instances import (
    AllocationEndpoint,
    Ending,
    Endpoint,
    Instance,
    InstanceState,
    Launch,
    ProcessEndpoint,
    SocketEndpoint,
    SshEndpoint,
)
from drivers.contract.offers import (
    AllocationFacts,
    BootFacts,
    GpuListing,
    InstanceType,
    Offer,
    Prepaid,
    Tenure,
)
from drivers.contract.tags import CLUSTER_TAG, LAUNCH_TAG, MARKET_TAG, POOL_TAG, STORE_TAG, TYPE_TAG

__all__ = [
    "CLUSTER_TAG",
    "LAUNCH_TAG",
    "MARKET_TAG",
    "POOL_TAG",
    "STORE_TAG",
    "TYPE_TAG",
    "AllocationEndpoint",
    "AllocationFacts",
    "BadConfiguration",
    "BootFacts",
    "Driver",
    "DriverError",
    "DriverOptions",
    "Ending",
    "Endpoint",
    "Finding",
    "GpuListing",
    "HasCatalog",
    "HasConsole",
    "HasOpenings",
    "HasPreflight",
    "HasQuotaAccount",
    "HasRegion",
    "HasResources",
    "Instance",
    "InstanceState",
    "InstanceType",
    "Launch",
    "NoCapacity",
    "Offer",
    "PoolContext",
    "Prepaid",
    "ProcessEndpoint",
    "QuotaExceeded",
    "Resource",
    "RetryLater",
    "SocketEndpoint",
    "SshEndpoint",
    "Tenure",
]
