"""The driver for Amazon EC2."""
