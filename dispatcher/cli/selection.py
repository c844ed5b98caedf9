"""The options by which commands select jobs. A command gets them all with `@selects`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from dispatcher.cli.output import fail
from dispatcher.client import Client, Selection
from dispatcher.model.units import quote

Command = Callable[..., None]

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Job ids.")]
BySubmission = Annotated[
    str | None, typer.Option("--submission", metavar="ID", help="The jobs of this submission.")
]
ByLabel = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="K=V", help="Jobs with this label. Repeatable."),
]
ByApp = Annotated[str | None, typer.Option("--app", metavar="NAME", help="The jobs of this app.")]
ByUser = Annotated[
    str | None, typer.Option("--user", metavar="NAME", help="The jobs of this user.")
]
ByState = Annotated[
    list[str] | None,
    typer.Option(
        "--state",
        metavar="A,B",
        help="Jobs in these states: queued, running, succeeded, failed or cancelled.",
    ),
]
ByName = Annotated[
    str | None,
    typer.Option("--name", metavar="PATTERN", help="Jobs with such a name, as in 'fit-*'."),
]
_Since = Annotated[
    str | None,
    typer.Option("--since", metavar="TIME", help="Jobs submitted since, as in 2h or 2027-01-15."),
]
ByWorker = Annotated[
    str | None, typer.Option("--worker", metavar="ID", help="Jobs with an attempt on this worker.")
]

_OPTIONS: dict[str, Any] = {
    "ids": Ids,
    "submission": BySubmission,
    "name": ByName,
    "labels": ByLabel,
    "app": ByApp,
    "states": ByState,
    "user": ByUser,
    "since": _Since,
    "worker": ByWorker,
}
"""The type of each option, by its parameter in `select`."""


def selects(*, required: bool, by_state: bool = True) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the options of a selection.

    The command declares the parameters `client` and `selection`, and the options take the place of
    the latter. With `required`, the command exits unless one of them is given.
    """
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _OPTIONS.items()
        if by_state or name != "states"
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_selection(**arguments: Any) -> None:
            client = Client()
            given = {name: arguments.pop(name, None) for name in _OPTIONS}
            selection = select(client, required=required, **given)
            command(client=client, selection=selection, **arguments)

        parameters = []
        for name, own in inspect.signature(command).parameters.items():
            if name == "selection":
                parameters += options
            elif name != "client":
                parameters.append(own.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        # Typer builds a command's options from these two.
        vars(with_selection)["__signature__"] = inspect.Signature(parameters)
        with_selection.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_selection

    return decorate


def select(
    client: Client,
    ids: Sequence[str] | None,
    submission: str | None,
    labels: Sequence[str] | None,
    app: str | None,
    states: Sequence[str] | None,
    user: str | None,
    *,
    required: bool,
    name: str | None = None,
    since: str | None = None,
    worker: str | None = None,
) -> Selection:
    """Build a selection from a command's options.

    Exits if a named job or submission does not exist, or if a selection is `required` and no option
    is given.
    """
    selection: Selection = {}
    if ids:
        _check_jobs_exist(client, ids)
        selection["ids"] = ids
    if submission is not None:
        selection["submission"] = submission
        if next(client.jobs(submission=submission, limit=1), None) is None:
            fail(f"there is no submission {quote(submission)}")
    if labels:
        selection["labels"] = pairs("--label", labels)
    if app is not None:
        selection["app"] = app
    if user is not None:
        selection["user"] = user
    if name is not None:
        selection["name"] = name
    if since is not None:
        selection["since"] = client.fixed_time(since)
    if worker is not None:
        selection["worker"] = worker
    if states:
        if not all(states):
            fail("--state is empty; name a state such as queued")
        selection["states"] = states
    if required and not selection:
        fail(
            "select jobs: give ids, or --submission, --name, --label, --app, --user, --state, "
            "--since or --worker"
        )
    return selection


def _check_jobs_exist(client: Client, ids: Sequence[str]) -> None:
    if client.counts(ids=ids).total() == len(set(ids)):
        return
    missing = min(set(ids) - {job["id"] for job in client.jobs(ids=ids)})
    hints = {"s-": "; for a submission, use --submission", "w-": "; for a worker, use --worker"}
    fail(f"there is no job {quote(missing)}{hints.get(missing[:2], '')}")


def pairs(option: str, texts: Sequence[str]) -> dict[str, str]:
    """Parse a repeated option's `KEY=VALUE` texts. Exits on a missing `=` or a repeated key."""
    found = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            fail(f"{option} {quote(text)} has no value; write KEY=VALUE")
        if key in found:
            fail(f"{option} {key} is given twice; keep one")
        found[key] = value
    return found
