"""The `login` and `logout` commands."""

import getpass
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dispatcher import client
from dispatcher.cli.output import AsJson, fail, print_json, printable, say
from dispatcher.client.certificates import Certificate
from dispatcher.client.saved_login import saved_login

_LONGEST_TOKEN = 8192


def login(
    url: Annotated[
        str | None,
        typer.Argument(
            metavar="[URL]", help="The daemon's address. Without one, show who you are."
        ),
    ] = None,
    fingerprint: Annotated[
        list[str] | None,
        typer.Option(metavar="SHA256", help="Trust this certificate. Repeat it for each daemon."),
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Trust your lab's own authority.")
    ] = None,
    allow_plaintext: Annotated[
        bool, typer.Option("--allow-plaintext", help="Allow http:// beyond this machine.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remember a daemon's address, its certificate, and your token, which is asked for or piped."""
    if url:
        caller = client.login(
            url,
            _read_token,
            fingerprints=fingerprint or (),
            ca_file=ca_file,
            allow_plaintext=allow_plaintext,
            confirm=_confirm if sys.stdin.isatty() else None,
        )
    elif saved := saved_login():
        caller = {"url": saved.url, **client.Client(login=saved).me()}
    else:
        fail("you are not logged in; run `dispatcher login URL`, with the URL from your admin")
    if as_json:
        print_json(caller)
    else:
        print(printable(f"Logged in to {caller['url']} as {caller['name']} ({caller['role']})."))
    for name in ("DISPATCHER_URL", "DISPATCHER_TOKEN"):
        if os.environ.get(name):
            say(f"{name} is set, and comes before the login; unset it")


def logout() -> None:
    """Forget the login. The token stays valid until an admin replaces it."""
    print("Logged out." if client.logout() else "You were not logged in.")


def _read_token() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("Token: ")
    return sys.stdin.buffer.read(_LONGEST_TOKEN).decode(errors="replace")


def _confirm(shown: Sequence[Certificate]) -> bool:
    for each in shown:
        why = f"no authority vouches for it: {each.distrust}" if each.distrust else "trusted"
        print(f"The daemon's certificate ({why}) has the fingerprint", file=sys.stderr)
        print(f"  {each.fingerprint}", file=sys.stderr)
    return typer.confirm("Is that what your admin has given you?", default=False, err=True)
