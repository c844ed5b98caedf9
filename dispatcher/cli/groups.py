"""Lists the commands in `dispatcher --help` under headings, by what they are for."""

from typing import Any

from typer.core import TyperGroup

GROUPS = {
    "Running jobs": ("login", "logout", "available", "run", "submit", "wait"),
    "Looking at jobs": ("jobs", "show", "why", "logs", "exec", "attach", "forward"),
    "Changing jobs": ("cancel", "requeue", "rerun", "priority"),
    "Files and reports": ("download", "files", "cost", "usage", "apps"),
    "Setting up": ("init", "check-config", "serve", "reload", "agent", "users", "test-notify"),
    "Workers and clouds": ("workers", "pools", "probe", "catalog", "cloud-test", "destroy"),
    "The store": ("backup", "restore", "release", "move-store"),
    "Without a daemon": ("explain", "simulate", "schema"),
}
"""The commands under each heading. The reference page has the same order."""


class GroupedCommands(TyperGroup):
    """A group whose help has a section for each of `GROUPS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each command's first sentence under its heading."""
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            rows = [
                (name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)
