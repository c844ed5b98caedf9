"""Generates the reference pages for the commands, the config and the job from the code."""
