"""The `users` commands, which show each user's share and budget, add users and replace tokens."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli.output import AsJson, fail, print_json, print_table, printable, say
from dispatcher.client import Client, ClientError
from dispatcher.model.money import dollars
from dispatcher.model.users import Role

if TYPE_CHECKING:
    from dispatcher.admin.users import Invitation

_AMOUNTS = "containers", "cpus", "gpus"

Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's name.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The config to change. [default: that of this host's daemon]",
    ),
]

app = typer.Typer()


@app.callback(invoke_without_command=True)
def users(context: typer.Context, as_json: AsJson = False) -> None:
    """Show each user's share, their usage against their limits, and their budget, or add one."""
    if context.invoked_subcommand:
        return
    found = Client().users()
    if as_json:
        print_json({"items": found})
        return
    header = "user", "role", "share", "queued", *_AMOUNTS
    print_table((*header, "recent use", "budget", "spent", "at stake"), map(_row, found))


def _row(user: dict[str, Any]) -> tuple[object, ...]:
    def against_limit(key: str) -> str:
        used = user["running"][key]
        limit = (user["limits"] or {}).get(key)
        return f"{used:.10g}" if limit is None else f"{used:.10g}/{limit:.10g}"

    budget = user["budget"]
    return (
        user["name"],
        user["role"],
        f"{user['share']:.10g}",
        user["queued"],
        *map(against_limit, _AMOUNTS),
        f"{user['recent_use']:.2f}",
        f"{dollars(budget['amount'])}/{budget['per']}" if budget else None,
        dollars(user["spent"]),
        dollars(user["at_stake"]) if budget else None,
    )


@app.command()
def add(
    name: Name,
    role: Annotated[
        Role,
        typer.Option(
            case_sensitive=False, metavar="ROLE", help="The user's role: user, admin or viewer."
        ),
    ] = Role.USER,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Add a user to the config, and print how they log in. Run this on the daemon's host."""
    from dispatcher.admin.users import add_user

    with _changing(config) as path:
        invitation = add_user(path, name, role)
    _print_invitation(f"Added {invitation.name} to {path}.", invitation, as_json)


@app.command()
def token(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Give a user a new token in place of all old ones. Run this on the daemon's host."""
    from dispatcher.admin.users import replace_token

    with _changing(config) as path:
        invitation = replace_token(path, name)
    _print_invitation(f"Replaced the token of {name}.", invitation, as_json)


@contextlib.contextmanager
def _changing(config: Path | None) -> Iterator[Path]:
    """Yield the config's path, and exit with the reason if the change fails."""
    from dispatcher.admin.files import AdminError
    from dispatcher.admin.local_daemon import config_in_use
    from dispatcher.config import ConfigError

    try:
        yield config or config_in_use()
    except (AdminError, ConfigError, ClientError) as error:
        fail(f"{error}\nno file was changed")
    except PermissionError as error:
        where = f"{error.filename}: " if error.filename else ""
        fail(f"{where}{error.strerror}; run this as the config's owner, or as root")


def _print_invitation(done: str, invitation: "Invitation", as_json: bool) -> None:
    if as_json:
        print_json(asdict(invitation))
        return
    command = f"dispatcher login {invitation.url}"
    if invitation.fingerprint:
        command += f" --fingerprint {invitation.fingerprint}"
    if invitation.is_in_force:
        print(printable(done), "The daemon has reloaded.")
    else:
        print(printable(done), "No daemon runs with that config; this counts once one starts.")
    print(f"Send {invitation.name} this command, and in private the token that it asks for:\n")
    print(f"  {printable(command)}\n  Token: {invitation.token}", flush=True)
    for note in invitation.notes:
        say(note)
