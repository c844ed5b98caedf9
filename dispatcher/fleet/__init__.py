"""Carries out the core's effects: driver calls, and links to agents."""
