"""The driver for Microsoft Azure."""
