"""The commands that download outputs, and that show and free what the dispatcher keeps."""

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.output import (
    EXIT_FAILURE,
    AsJson,
    fail,
    print_json,
    print_table,
    printable,
    say,
)
from dispatcher.cli.selection import selects
from dispatcher.cli.transfers import ShownProgress, report_download
from dispatcher.client import Client, IncompleteDownload, Selection
from dispatcher.model.units import approximate_size, count, format_duration

app = typer.Typer(rich_markup_mode=None)

Whose = Annotated[
    str | None,
    typer.Option("--user", metavar="NAME", help="Whose files, if an admin means another user's."),
]


@selects(required=True)
def download(
    client: Client,
    selection: Selection,
    to: Annotated[Path, typer.Option(metavar="DIR", help="Where the jobs' folders go.")] = Path(),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace local files that differ.")
    ] = False,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Take each job's checkpoint, not its outputs.")
    ] = False,
) -> None:
    """Download jobs' outputs, each job's into a folder of its own, and print the files' paths."""
    counts = client.counts(**selection)
    try:
        with ShownProgress() as progress:
            downloaded = client.download(
                to,
                if_different="overwrite" if overwrite else "refuse",
                checkpoint=checkpoint,
                progress=progress,
                **selection,
            )
    except IncompleteDownload as error:
        downloaded = error.downloaded
    for path in downloaded.files:
        print(printable(path), flush=True)
    report_download(downloaded)
    if (unfinished := counts["queued"] + counts["running"]) and not checkpoint:
        say(f"{count(unfinished, 'job')} of the selection had not ended, and had no outputs yet")
    if any("differs" in problem for problem in downloaded.problems):
        fail("to replace what differs, give --overwrite; or use another --to", EXIT_FAILURE)
    if downloaded.problems:
        raise typer.Exit(EXIT_FAILURE)
    if not downloaded.files:
        lack = f"no selected job has {'a checkpoint' if checkpoint else 'published a file'}"
        fail(lack if counts.total() else "no job matches that selection", EXIT_FAILURE)


@app.callback(invoke_without_command=True)
def files(context: typer.Context, user: Whose = None, as_json: AsJson = False) -> None:
    """Show how much the dispatcher keeps for you, or free some of it."""
    if context.invoked_subcommand:
        return
    kept = Client().kept_files(user)
    if as_json:
        print_json(kept)
        return
    quota = "no quota" if kept["quota"] is None else f"a quota of {approximate_size(kept['quota'])}"
    print(
        f"{kept['user']} has {approximate_size(kept['used'])} here, with {quota}. "
        f"Files are kept for {format_duration(kept['retention'])} after their last use."
    )
    if kept["uploads"]:
        uploads = approximate_size(kept["uploads"])
        print(f"Uploads take {uploads}; `dispatcher files prune` frees them.")
    if kept["largest"]:
        print()
        rows = (
            (each["job"], each["name"], approximate_size(each["size"]), each["kept_until"][:10])
            for each in kept["largest"]
        )
        print_table(("job", "name", "size", "kept until"), rows)
        print("\n`dispatcher files remove ID` frees a job's.")


@app.command()
@selects(required=True)
def remove(
    client: Client,
    selection: Selection,
) -> None:
    """Delete jobs' kept outputs and checkpoints. Those that have a URL are not touched."""
    _report(client.remove_files(**selection), "set of outputs or checkpoints")


@app.command()
def prune(user: Whose = None) -> None:
    """Delete uploads that no unfinished job needs. A finished job can then not be rerun."""
    _report(Client().prune_uploads(user), "upload")


def _report(counts: dict[str, int], noun: str) -> None:
    first, space, rest = noun.partition(" ")
    print(f"removed {count(counts['removed'], first)}{space}{rest}", flush=True)
    if counts["spared"]:
        say(f"kept {counts['spared']:,} that unfinished jobs need")
