"""The driver contract, and the built-in drivers. Only `drivers.contract` is public."""
