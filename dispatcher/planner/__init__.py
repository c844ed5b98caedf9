"""Decides who runs where and what to launch or stop, and can say why."""
