"""Measures the real daemon against its targets. Run `python -m benchmarks --help`."""
