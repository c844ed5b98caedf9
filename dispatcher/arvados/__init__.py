"""Stands in for arvados-dispatch-cloud. Nothing outside this package knows of Arvados."""
