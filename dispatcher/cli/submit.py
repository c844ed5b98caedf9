"""The `submit` command."""

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.dry_runs import DryRun, print_dry_run
from dispatcher.cli.jobs import Wait, read_input, report_submission
from dispatcher.cli.output import AsJson, fail
from dispatcher.cli.transfers import MaxUpload, ShownProgress, upload_limit
from dispatcher.client import ApiError, BadJob, Client
from dispatcher.client.preparing import Options


def submit(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="The jobs, as YAML, JSON, JSON Lines or an sbatch script; - is stdin.",
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARG]...", help="The arguments of a Slurm script."),
    ] = None,
    image: Annotated[
        str | None, typer.Option(metavar="I", help="The image in which a Slurm script runs.")
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION", help="An option for a Slurm script, as for sbatch. Repeatable."
        ),
    ] = None,
    wait: Wait = False,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Makes it safe to repeat this command.")
    ] = None,
    max_upload: MaxUpload = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Submit one job, a list or a Slurm script, all or nothing, and print their ids."""
    jobs = read_input(file) if file == "-" else Path(file)
    client = Client()
    try:
        with ShownProgress() as progress:
            options: Options = {
                "image": image,
                "arguments": arguments or (),
                "sbatch_options": sbatch or (),
                "max_upload": upload_limit(max_upload),
                "progress": progress,
            }
            if dry_run:
                print_dry_run(client.dry_run(jobs, **options), as_json)
                return
            submission = client.submit(jobs, idempotency_key=idempotency_key, **options)
    except (ApiError, BadJob) as error:
        if isinstance(error, ApiError) and error.status not in (400, 413, 422):
            raise
        name = "stdin" if file == "-" else str(jobs)
        fail(f"{name}: {str(error).removeprefix(f'{name}: ')}")
    report_submission(client, submission, wait, as_json)
