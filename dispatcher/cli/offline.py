"""The commands that need no daemon. Each imports its libraries only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli import output
from dispatcher.cli.apps import print_projections, type_name
from dispatcher.cli.jobs import read_input
from dispatcher.cli.output import NO, AsJson, fail, print_json, print_table
from dispatcher.cli.workers import print_gpus
from dispatcher.model.units import count, format_size

if TYPE_CHECKING:
    from dispatcher.config import Config

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The config file.")]


def read_config(path: Path, *, catalogs: bool = True) -> "Config":
    from dispatcher.config import ConfigError, load_config

    try:
        return load_config(path, catalogs=catalogs)
    except ConfigError as error:
        fail(error)


def check_config(config: ConfigFile, as_json: AsJson = False) -> None:
    """Check a config file, without calling any cloud."""
    pools = read_config(config).rules.pools.values()
    if as_json:
        summary = {pool.name: {"instance_types": len(pool.instance_types)} for pool in pools}
        print_json({"valid": True, "pools": summary})
        return
    types = sum(len(pool.instance_types) for pool in pools)
    print(f"{config} is valid: {count(len(pools), 'pool')}, {count(types, 'instance type')}")


def explain(
    file: Annotated[str, typer.Argument(metavar="FILE", help="One job; - is stdin.")],
    config: ConfigFile,
    as_json: AsJson = False,
) -> None:
    """Say which instance types can run a job, and why not the others."""
    from dispatcher.documents.jobs import read_jobs
    from dispatcher.documents.parse import Unreadable
    from dispatcher.documents.validate import Invalid
    from dispatcher.explain import explain_job
    from dispatcher.fleet.catalogs import cached_types

    loaded = read_config(config)
    try:
        spec, *others = read_jobs(read_input(file))
    except (Unreadable, Invalid) as error:
        fail(f"{file}: {error}")
    if others:
        fail(f"{file}: it holds {len(others) + 1:,} jobs, and explain takes one")
    answer = explain_job(spec, loaded)
    for pool in loaded.rules.pools.values():
        if pool.cloud and not cached_types(loaded, pool.name):
            output.say(f"pool {pool.name} is left out, since no daemon here has fetched its types")
    if as_json:
        print_json(answer)
    else:
        _print_explanation(answer)
    if not answer["eligible"]:
        raise typer.Exit(NO)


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
        keys = "pool", *["variant"] * ("variant" in rejected[0]), "reason", "detail"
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
        raise typer.Exit(NO)
