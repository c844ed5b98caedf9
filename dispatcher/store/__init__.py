"""The durable queue, its history and its logs."""
