"""The commands that systemd runs."""

from pathlib import Path
from typing import Annotated

import typer

from dispatcher import systemd
from dispatcher.cli.offline import ArvadosConfig
from dispatcher.cli.output import NO, fail


def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Without one, this machine is the worker.")
    ] = None,
    arvados_config: ArvadosConfig = None,
    private: Annotated[Path | None, typer.Option(hidden=True)] = None,
    trial: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the daemon. SIGHUP reloads the config; SIGTERM leaves jobs running."""
    from dispatcher import daemon
    from dispatcher.config import ConfigError

    if config and arvados_config:
        fail("give either --config FILE or --arvados-config FILE")
    try:
        if arvados_config:
            from dispatcher.arvados.serve import serve_cluster

            serve_cluster(arvados_config)
        elif private:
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
