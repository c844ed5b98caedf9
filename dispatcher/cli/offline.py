"""The commands that need no daemon. Each imports its libraries only when it runs."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli import output
from dispatcher.cli.apps import print_projections, type_name
from dispatcher.cli.jobs import read_input
from dispatcher.cli.output import EXIT_FAILURE, AsJson, fail, print_json, print_table
from dispatcher.cli.workers import print_gpus
from dispatcher.model.money import dollars
from dispatcher.model.units import count, format_size

if TYPE_CHECKING:
    from dispatcher.arvados.cluster import Cluster
    from dispatcher.config import Config

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The config file.")]
EitherConfig = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The config file.")
]
ArvadosConfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An Arvados cluster's config, instead of --config."),
]


def _given_config(config: Path | None, arvados_config: Path | None) -> Path:
    """Return the path from `--config` or `--arvados-config`. Exits unless exactly one is given."""
    path = config or arvados_config
    if not path or (config and arvados_config):
        fail("give either --config FILE or --arvados-config FILE")
    return path


def _read_cluster(path: Path) -> "Cluster":
    from dispatcher.arvados.cluster import load_cluster
    from dispatcher.config import ConfigError

    try:
        return load_cluster(path)
    except ConfigError as error:
        fail(error)


def read_config(path: Path, *, catalogs: bool = True) -> "Config":
    """Load a config file, or exit with its mistakes. `catalogs=False` skips its catalog files."""
    from dispatcher.config import ConfigError, load_config

    try:
        return load_config(path, catalogs=catalogs)
    except ConfigError as error:
        fail(error)


def check_config(
    config: EitherConfig = None, arvados_config: ArvadosConfig = None, as_json: AsJson = False
) -> None:
    """Check a config file, and say what it can spend and leaves open. No cloud is called."""
    path = _given_config(config, arvados_config)
    exposure: dict[str, Any] = {}
    if arvados_config:
        pools = _check_cluster(path)
    else:
        pools, exposure = _check_config(path)
    if as_json:
        summary = {name: {"instance_types": types} for name, types in pools.items()}
        print_json({"valid": True, "pools": summary, **exposure})
        return
    # Types that are measured or fetched are not known yet, and a count of 0 would alarm.
    types = f", {count(sum(pools.values()), 'instance type')}" if any(pools.values()) else ""
    print(f"{path} is valid: {count(len(pools), 'pool')}{types}")
    if exposure:
        _print_exposure(exposure["most_per_hour"], exposure["open"])


def _print_exposure(most: float | None, openings: list[str]) -> None:
    if most is None:
        print("Nothing but the cloud's quotas bounds what it can spend in an hour.")
    elif most:
        print(f"It can spend at most {dollars(most)} an hour.")
    if openings:
        print("It leaves open:", *(f"- {opening}" for opening in openings), sep="\n")


def _check_config(path: Path) -> tuple[dict[str, int], dict[str, Any]]:
    """Return each pool's number of instance types, and the config's spending and security risks."""
    from dispatcher.config import exposure

    config = read_config(path)
    if config.database and not find_spec("psycopg"):
        from dispatcher.store.postgresql import NO_PSYCOPG

        fail(f"{path}: database: {NO_PSYCOPG}")
    for warning in exposure.warnings(config):
        output.say(warning)
    pools = {pool.name: len(pool.instance_types) for pool in config.rules.pools.values()}
    most = exposure.most_per_hour(config)
    return pools, {"most_per_hour": most, "open": list(exposure.openings(config))}


def _check_cluster(path: Path) -> dict[str, int]:
    from dispatcher.arvados.site import prepare
    from dispatcher.arvados.translation import POOL
    from dispatcher.config import ConfigError

    try:
        site = prepare(_read_cluster(path))
    except ConfigError as error:
        fail(error)
    for warning in site.warnings:
        output.say(warning)
    return {POOL: len(site.cluster.types)}


def explain(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="One job, or Arvados container; - is stdin.")
    ],
    config: EitherConfig = None,
    arvados_config: ArvadosConfig = None,
    as_json: AsJson = False,
) -> None:
    """Say which variants and instance types can run a job, at what cost, and why not the others.

    It needs only the config, and calls no cloud.
    """
    from dispatcher.documents.allowance import Unreadable
    from dispatcher.documents.validate import Invalid

    path = _given_config(config, arvados_config)
    try:
        answer = _explain_container(file, path) if arvados_config else _explain_job(file, path)
    except (Unreadable, Invalid) as error:
        fail(f"{file}: {error}")
    if as_json:
        print_json(answer)
    else:
        _print_explanation(answer)
    if not answer["eligible"]:
        raise typer.Exit(EXIT_FAILURE)


def _explain_job(file: str, config: Path) -> dict[str, Any]:
    from dispatcher.cli.explanation import explain_job
    from dispatcher.documents.jobs import read_jobs
    from dispatcher.fleet.catalogs import cached_types

    loaded = read_config(config)
    spec, *others = read_jobs(read_input(file))
    if others:
        fail(f"{file}: it holds {len(others) + 1:,} jobs, and explain takes one")
    answer = explain_job(spec, loaded)
    for pool in loaded.rules.pools.values():
        if pool.cloud and not cached_types(loaded, pool.name):
            output.say(f"pool {pool.name} is left out, since no daemon here has fetched its types")
    return answer


def _explain_container(file: str, config: Path) -> dict[str, Any]:
    from dispatcher.arvados.explain import explain_container

    cluster = _read_cluster(config)
    for warning in cluster.warnings:
        output.say(warning)
    return explain_container(read_input(file), cluster)


def _print_explanation(answer: dict[str, Any]) -> None:
    needs = answer["needs"]
    print(
        f"The job needs {count(needs['cpus'], 'CPU')}, {format_size(needs['memory'])} of memory, "
        f"{format_size(needs['disk'])} of disk and {count(needs['gpus'], 'GPU')}.\n"
    )
    if eligible := answer["eligible"]:
        print_projections("eligible, best first", eligible, answer["late"])
    else:
        print("No instance type can run it.")
    if rejected := answer["rejected"]:
        print()
        keys = ["pool", "reason", "detail"]
        if "variant" in rejected[0]:
            keys.insert(1, "variant")
        print_table(
            ("rejected", *keys), ([type_name(r), *(r[key] for key in keys)] for r in rejected)
        )


def probe(as_json: AsJson = False) -> None:
    """Show what the agent finds on this machine. Exits with 1 if a GPU is faulty."""
    from dispatcher.agent.machine import measure

    machine = measure(Path.home())
    machine["gpus"] = [{**gpu, "healthy": not gpu["fault"]} for gpu in machine["gpus"]]
    if as_json:
        print_json(machine)
    else:
        output.print_fields(
            {
                "arch": machine["arch"],
                "CPUs": machine["cpus"],
                "memory": format_size(machine["memory"]),
                "free disk": format_size(machine["disk"]),
                **{name: engine["version"] for name, engine in machine["engines"].items()},
                **{name: f"does not work: {why}" for name, why in machine["engine_faults"].items()},
                "GPUs": machine["gpu_fault"] or len(machine["gpus"]),
                "driver": machine["driver_version"],
                "CUDA": machine["cuda"],
            }
        )
        print_gpus(machine["gpus"])
    if machine["gpu_fault"] or not all(gpu["healthy"] for gpu in machine["gpus"]):
        raise typer.Exit(EXIT_FAILURE)
