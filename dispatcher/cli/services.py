"""The commands that systemd runs."""

from pathlib import Path
from typing import Annotated

import typer

from dispatcher import systemd
from dispatcher.cli.output import NO, fail


def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Without one, this machine is the worker.")
    ] = None,
    private: Annotated[Path | None, typer.Option(hidden=True)] = None,
    trial: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the daemon. SIGHUP reloads the config; SIGTERM leaves jobs running."""
    from dispatcher import daemon
    from dispatcher.config import ConfigError

    try:
        if private:
            daemon.serve_privately(config, private, trial)
        else:
            daemon.serve(config)
    except ConfigError as error:
        fail(error)
    except daemon.StartError as error:
        fail(error, NO)


def agent(
    socket: Annotated[Path, typer.Option(metavar="PATH", help="The Unix socket to listen on.")],
    directory: Annotated[Path, typer.Option(metavar="PATH", help="Where attempts are kept.")],
) -> None:
    """Run the jobs of a local pool, apart from the daemon and its user."""
    from dispatcher.agent.listener import listen

    listen(socket, directory, on_ready=lambda: systemd.notify("READY=1"))
