"""Describes each command in a page, from the same help that `--help` prints."""

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tools.reference.markdown import Incomplete, wrapped

# Typer's classes for commands and parameters are private, and differ between its versions.
Command = Any
Parameter = Any

_GUIDES = {
    "login": "[What a user does](../getting-started/setting-up.md#what-a-user-does)",
    "available": "[Before you submit](../researchers/availability.md)",
    "run": "[Your files](../researchers/projects.md) and "
    "[Interactive work](../researchers/interactive.md)",
    "submit": "[the job's keys](job.md) and [Coming from Slurm](../researchers/from-slurm.md)",
    "wait": "[Waiting and failures](command-line.md#waiting-and-failures)",
    "show": "[Usage](../researchers/usage.md)",
    "why": "[Scheduling](../researchers/scheduling.md)",
    "exec": "[`exec` and `workers ssh`](command-line.md#exec-and-workers-ssh)",
    "attach": "[Interactive work](../researchers/interactive.md)",
    "forward": "[Interactive work](../researchers/interactive.md)",
    "requeue": "[Preemption](../operators/preemption.md)",
    "rerun": "[Jobs](../researchers/jobs.md) and [Checkpoints](../researchers/checkpoints.md)",
    "download": "[Your files](../researchers/projects.md)",
    "files": "[Your files](../researchers/projects.md)",
    "cost": "[Cost](../operators/cost.md)",
    "usage": "[Waste](../operators/waste.md)",
    "apps": "[Variants](../researchers/variants.md)",
    "init": "[Setting up](../getting-started/setting-up.md)",
    "check-config": "[the config's keys](config.md)",
    "serve": "[Running as a service](../operators/service.md) and "
    "[Arvados](../operators/arvados.md)",
    "reload": "[Reloading](../operators/service.md#reloading)",
    "agent": "[Running as a service](../operators/service.md)",
    "users": "[Users](../operators/users.md)",
    "test-notify": "[Notification targets](../operators/notifications.md)",
    "workers": "[Workers](../operators/workers.md)",
    "workers ssh": "[`exec` and `workers ssh`](command-line.md#exec-and-workers-ssh)",
    "probe": "[GPUs](../operators/gpus.md)",
    "catalog": "[Catalogs](../operators/catalogs.md)",
    "cloud-test": "[Testing a cloud account](../operators/cloud-test.md)",
    "destroy": "[what it removes](command-line.md#destroy)",
    "backup": "[The store](../operators/store.md)",
    "restore": "[The store](../operators/store.md)",
    "release": "[The store](../operators/store.md)",
    "move-store": "[Failover](../operators/failover.md)",
    "explain": "[Scheduling](../researchers/scheduling.md)",
    "simulate": "[Simulating](../operators/simulate.md)",
}
"""The pages that show each command at work."""

_DEFAULT = re.compile(r"\s*\[default: (.+)\]")


def _is_argument(parameter: Parameter) -> bool:
    return bool(parameter.param_type_name == "argument")


def _spelling(parameter: Parameter) -> str:
    if _is_argument(parameter):
        word = str(parameter.metavar or parameter.name.upper())
        return f"[{word}]..." if parameter.nargs == -1 and "..." not in word else word
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'VALUE'}"


def _default(parameter: Parameter) -> str:
    if stated := _DEFAULT.search(parameter.help):
        return stated[1]
    if parameter.required:
        return "required"
    value = parameter.default
    if value is None or isinstance(value, bool):
        return ""
    return str(value.value if isinstance(value, enum.Enum) else value)


def _table(name: str, parameters: Sequence[Parameter]) -> str:
    rows = []
    for each in parameters:
        meaning = _DEFAULT.sub("", each.help or "")
        if meaning in ("", "Repeatable."):
            raise Incomplete(f"{_spelling(each)} of `{name}` has no description; give it a help.")
        cells = f"`{_spelling(each)}`", meaning.replace("*", r"\*"), _default(each)
        rows.append([cell.replace("|", r"\|") for cell in cells])
    columns = 3 if any(row[2] for row in rows) else 2
    first = "Argument or option" if any(map(_is_argument, parameters)) else "Option"
    lines = [[first, "Meaning", "Default"], ["---"] * 3, *rows]
    return "\n".join(f"| {' | '.join(line[:columns])} |".replace("|  |", "| |") for line in lines)


def _shown(command: Command) -> list[Parameter]:
    return [each for each in command.params if not each.hidden]


def _sections(name: str, command: Command, selection: Sequence[Parameter]) -> Iterator[str]:
    """Yield the paragraphs about a command, and then those about its subcommands."""
    if not command.help:
        raise Incomplete(f"The command `{name}` has no description; give it a docstring.")
    own = _shown(command)
    selectors = {(_spelling(each), each.help) for each in selection}
    others = [each for each in own if (_spelling(each), each.help) not in selectors]
    selects = bool(selection) and len(own) - len(others) == len(selection)
    if selects:
        own = others
    subcommands = getattr(command, "commands", {})

    usage = ["dispatcher", name]
    if not all(map(_is_argument, own)):
        usage.append("[OPTIONS]")
    usage += [_spelling(each) for each in own if _is_argument(each)]
    if selects:
        usage.append("SELECTION")
    if subcommands:
        usage.append("[COMMAND]")

    paragraphs = command.help.split("\n\n")
    if selects:
        paragraphs[-1] += " It takes a [selection](#selecting-jobs)."
    if name in _GUIDES:
        paragraphs[-1] += f" See {_GUIDES[name]}."

    yield f"### `{name}`"
    yield f"```text\n{' '.join(usage)}\n```"
    yield from map(wrapped, paragraphs)
    if own:
        yield _table(name, own)
    for word, subcommand in subcommands.items():
        yield from _sections(f"{name} {word}", subcommand, selection)


def with_commands(template: str, root: Command, groups: Mapping[str, Sequence[str]]) -> str:
    """Return the template with its index, its selection and its commands filled in."""
    if ungrouped := root.commands.keys() - {name for names in groups.values() for name in names}:
        raise Incomplete(f"`{min(ungrouped)}` is in no group; add it in dispatcher/cli/groups.py.")
    # `requeue` takes nothing but a selection and --json.
    selection = [each for each in _shown(root.commands["requeue"]) if "--json" not in each.opts]
    index, body = [], []
    for heading, names in groups.items():
        links = ", ".join(f"[`{name}`](#{name})" for name in names)
        index.append(wrapped(f"**{heading}:** {links}", bullet=True))
        body.append(f"## {heading}")
        for name in names:
            body += _sections(name, root.commands[name], selection)
    return (
        template.replace("{{index}}", "\n".join(index))
        .replace("{{options}}", _table("dispatcher", _shown(root)))
        .replace("{{selection}}", _table("requeue", selection))
        .replace("{{commands}}", "\n\n".join(body))
    )
