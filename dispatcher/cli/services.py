"""The commands that run the daemon and the agent, and that reload the daemon."""

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.offline import ArvadosConfig
from dispatcher.cli.output import EXIT_FAILURE, AsJson, fail, print_json, printable, say
from dispatcher.client import Client
from dispatcher.daemon import systemd
from dispatcher.model.units import count


def serve(
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The config file. Without one, this machine is the only worker."
        ),
    ] = None,
    arvados_config: ArvadosConfig = None,
    private: Annotated[Path | None, typer.Option(hidden=True)] = None,
    test_instance: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the daemon. `reload` or SIGHUP reloads the config; SIGTERM leaves jobs running."""
    from dispatcher.config import ConfigError
    from dispatcher.server.main import StartError, serve_privately
    from dispatcher.server.main import serve as serve_daemon

    if config and arvados_config:
        fail("give either --config FILE or --arvados-config FILE")
    try:
        if arvados_config:
            from dispatcher.arvados.serve import serve_cluster

            serve_cluster(arvados_config)
        elif private:
            serve_privately(config, private, test_instance)
        else:
            serve_daemon(config)
    except ConfigError as error:
        fail(error)
    except StartError as error:
        fail(error, EXIT_FAILURE)


def reload(as_json: AsJson = False) -> None:
    """Have the daemon read its config again, and say whether it has accepted it."""
    reloaded = Client().reload()
    if as_json:
        print_json(reloaded)
        return
    has = f"{count(len(reloaded['pools']), 'pool')}, {count(len(reloaded['users']), 'user')}"
    file = reloaded["file"] or "its defaults, since it has no config file"
    print(printable(f"The daemon at {reloaded['daemon']} has reloaded {file}: {has}."))
    for warning in reloaded["warnings"]:
        say(warning)


def agent(
    socket: Annotated[Path, typer.Option(metavar="PATH", help="The Unix socket to listen on.")],
    directory: Annotated[Path, typer.Option(metavar="PATH", help="Where attempts are kept.")],
) -> None:
    """Run the jobs of a local pool, apart from the daemon and its user."""
    from dispatcher.agent.listener import listen

    listen(socket, directory, on_ready=lambda: systemd.notify("READY=1"))
