"""The `dispatcher` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from dispatcher import __version__
from dispatcher.cli import (
    apps,
    available,
    backup,
    cloud,
    cost,
    files,
    init,
    interactive,
    jobs,
    login,
    logs,
    notifications,
    offline,
    pools,
    run,
    schema,
    services,
    shells,
    simulate,
    submit,
    usage_report,
    users,
    views,
    workers,
)
from dispatcher.cli.cloud_test.command import cloud_test
from dispatcher.cli.groups import GroupedCommands
from dispatcher.cli.output import EXIT_BAD_INPUT, say
from dispatcher.client import ClientError

app = typer.Typer(
    cls=GroupedCommands,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

app.command()(login.login)
app.command()(login.logout)
app.command()(init.init)
app.command()(services.serve)
app.command()(services.reload)
# Whatever follows the job's program is the job's, with or without `--`.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(submit.submit)
app.command()(views.jobs)
app.command()(views.show)
app.command()(views.why)
app.command()(logs.logs)
app.command(context_settings={"allow_interspersed_args": False})(shells.exec)
app.command()(interactive.attach)
app.command()(interactive.forward)
app.command()(jobs.wait)
app.command()(files.download)
app.add_typer(files.app, name="files")
app.command()(jobs.cancel)
app.command()(jobs.requeue)
app.command()(jobs.rerun)
app.command()(jobs.priority)
workers.app.command(context_settings={"allow_interspersed_args": False})(shells.ssh)
app.add_typer(workers.app, name="workers")
app.add_typer(pools.app, name="pools")
app.command()(apps.apps)
app.command()(cost.cost)
app.command()(usage_report.usage)
app.command()(notifications.test_notify)
app.command()(available.available)
app.add_typer(users.app, name="users")
app.command()(offline.explain)
app.command()(offline.check_config)
app.command()(schema.schema)
app.command()(offline.probe)
app.command()(simulate.simulate)
app.command()(cloud.catalog)
app.command()(cloud_test)
app.command()(cloud.destroy)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(backup.release)
app.command()(backup.move_store)
app.command()(services.agent)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dispatcher {__version__}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run a queue of containers on the cloud VMs and lab machines that cost least."""
    # Left until Python exits, a flush into a pipe that `head` has closed would print an exception.
    context.call_on_close(lambda: print(end="", flush=True))


def main() -> None:
    """Run the command line. A client or OS error becomes one line on stderr and exit code 2."""
    # Imports make many objects and no garbage. Looking for it would slow each start and exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character.
    try:
        app(prog_name="dispatcher")
    except (ClientError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            say(f"{error.filename}: {error.strerror}")
        else:
            say(str(error))
        sys.exit(EXIT_BAD_INPUT)
