"""Reads the YAML and JSON that people write, and tells them what is wrong with it."""
