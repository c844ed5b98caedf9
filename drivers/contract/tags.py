"""The tags by which the dispatcher knows its own instances."""

CLUSTER_TAG = "dispatcher-cluster"
POOL_TAG = "dispatcher-pool"
STORE_TAG = "dispatcher-store"
LAUNCH_TAG = "dispatcher-launch"
TYPE_TAG = "dispatcher-type"
MARKET_TAG = "dispatcher-market"
