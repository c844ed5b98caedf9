"""`dispatcher simulate`: what a workload would cost, by the daemon's own planner."""

import enum
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from dispatcher.cli import output
from dispatcher.cli.jobs import duration
from dispatcher.cli.offline import read_config
from dispatcher.cli.output import AsJson, fail, print_json, say
from dispatcher.model.money import dollars
from dispatcher.model.units import count, format_duration

if TYPE_CHECKING:
    from dispatcher.model.rules import Rules
    from dispatcher.sim.market import Market

T = TypeVar("T")

LARGEST_FILE = 256 * 2**20
_NO_LIMIT = 10**9
_LONGEST_STOCK = 366 * 86400


class SpeedKnowledge(enum.StrEnum):
    """Whether the planner learns apps' true speeds, is told them, or ignores speeds."""

    LEARNED = "learned"
    TOLD = "told"
    IGNORED = "ignored"


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help, show_default=False)


def simulate(
    workload: Annotated[
        Path,
        typer.Argument(
            metavar="WORKLOAD.csv", help="The jobs to replay, as `jobs --csv` writes them."
        ),
    ],
    catalog: Annotated[Path | None, _file("Instance types, for pools that list none.")] = None,
    config: Annotated[
        Path | None, _file("A config, for its scheduling and its pools' types and limits.")
    ] = None,
    boot: Annotated[str, typer.Option(metavar="D", help="How long a boot takes.")] = "60s",
    patience: Annotated[
        str | None, typer.Option(metavar="D", help="Overrides scheduling.patience.")
    ] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Every job prefers spot.")] = False,
    right_size: Annotated[
        bool, typer.Option("--right-size", help="Every job is right-sized.")
    ] = False,
    interruptions: Annotated[
        float,
        typer.Option(metavar="N", min=0, max=3600, help="Preemptions per spot worker per hour."),
    ] = 0,
    stock: Annotated[Path | None, _file("When each zone has spot.")] = None,
    spot_prices: Annotated[Path | None, _file("Each zone's spot price over time.")] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The random seed of the interruptions.")
    ] = 0,
    apps: Annotated[Path | None, _file("Apps' variants, and their true speeds.")] = None,
    speeds: Annotated[
        SpeedKnowledge,
        typer.Option(
            metavar="HOW",
            help="How the planner knows the true speeds: learned, told or ignored.",
            case_sensitive=False,
        ),
    ] = SpeedKnowledge.LEARNED,
    schedule: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write workers.csv and attempts.csv here.")
    ] = None,
    plot: Annotated[Path | None, _file("Draw the fleet and the queue over time, as SVG.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a workload through the real planner, and report the bill and the waits."""
    from dispatcher.documents.apps import read_apps
    from dispatcher.documents.validate import Invalid
    from dispatcher.documents.workload import read_workload
    from dispatcher.sim import report
    from dispatcher.sim.cloud import Settings
    from dispatcher.sim.plot import draw
    from dispatcher.sim.replay import Replay

    rules = _rules(config, catalog)
    if patience is not None:
        rules = replace(rules, patience=duration("--patience", patience) or 0)
    settings = Settings(
        boot=duration("--boot", boot) or 0,
        spot=spot,
        right_size=right_size,
        interruptions=interruptions,
        market=_market(stock, spot_prices),
        seed=seed,
        apps=_read(apps, read_apps) if apps else {},
        speeds=speeds,
    )
    jobs = _read(workload, read_workload)
    given = {"--interruptions": interruptions, "--stock": stock, "--spot-prices": spot_prices}
    if not spot and all(job.shape.spot == "never" for job in jobs):
        for flag in filter(given.get, given):
            fail(f"{flag} applies only to spot workers; add --spot")
    if right_size and all(job.peak is None for job in jobs):
        fail(f"{workload}: --right-size needs the column peak_mib, which `jobs --csv` writes")
    on_spot = {t.name for pool in rules.pools.values() for t in pool.instance_types if t.spot_price}
    if spot_prices and len(on_spot) > 1:
        fail(f"{spot_prices} prices one type, and {len(on_spot):,} have a spot_price; keep one")
    if settings.market.last_change > jobs[-1].submitted + _LONGEST_STOCK:
        fail(f"{stock}: it runs over a year past the last job; give t_s on the clock of submit_s")
    if unused := sorted(settings.apps.keys() - {job.shape.app for job in jobs}):
        output.say(f"no job in {workload} names these apps of {apps}: {', '.join(unused)}")
    try:
        with output.progress_bar() as show:
            replay = Replay(jobs, rules, settings).run(lambda ended: show(ended, len(jobs), "jobs"))
    except Invalid as error:
        fail(f"{workload}: {error}")
    summary = report.summarise(replay)
    if as_json:
        print_json(summary)
    else:
        _print(summary)
    if schedule:
        report.write_schedule(replay, schedule)
    if plot:
        plot.write_text(draw(replay))


def _read(path: Path, reader: Callable[[bytes], T]) -> T:
    from dispatcher.documents.allowance import Unreadable
    from dispatcher.documents.validate import Invalid

    with path.open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        fail(f"{path}: it is over the limit of 256 MiB")
    try:
        return reader(content)
    except (Unreadable, Invalid) as error:
        fail(f"{path}: {error}")


def _market(stock: Path | None, prices: Path | None) -> "Market":
    from dispatcher.documents.spot import read_spot_prices, read_stock
    from dispatcher.sim.market import Market

    market = Market(
        _read(stock, read_stock) if stock else {}, _read(prices, read_spot_prices) if prices else {}
    )
    if prices and (unpriced := sorted(market.stock.keys() - market.prices.keys())):
        fail(f"{prices}: it has no price for the zone {unpriced[0]} of {stock}")
    return market


def _rules(config: Path | None, catalog: Path | None) -> "Rules":
    """Return the rules to simulate: the config's pools, or one unlimited pool of the catalog."""
    from dispatcher.documents.catalog import included, read_catalog
    from dispatcher.model.rules import PoolRules, Rules

    types = _read(catalog, read_catalog) if catalog else []
    rules = read_config(config).rules if config else Rules({})
    pools = {}
    for name, pool in rules.pools.items():
        own = pool.instance_types
        if not own and pool.cloud:
            own = tuple(included(types, pool.include))
        if own:
            # Every simulated worker is rented, and its image is known to boot.
            rented = replace(pool, capped=True, slow_start=False)
            pools[name] = replace(rented, instance_types=own, listing_delay=0)
        elif name != "local":
            say(f"pool {name} is left out, since it has no instance types")
    if not pools and not types:
        fail("there are no instance types; give --catalog FILE, or a --config that lists some")
    whole = PoolRules("catalog", instance_types=tuple(types), max_workers=_NO_LIMIT)
    return replace(rules, pools=pools or {whole.name: whole})


def _right_sized(summary: dict[str, Any]) -> str | None:
    if not summary["right_sized"]:
        return None
    return f"{count(summary['right_sized'], 'attempt')}; {summary['killed']:,} ran out of memory"


def _print(summary: dict[str, Any]) -> None:
    cost = summary["cost"]
    preempted = summary["preemptions"]
    failed = summary["failed"]
    spent = {
        f"  {use.replace('_', ' ')}": f"{dollars(amount)} ({amount / (cost or 1):.0%})"
        for use, amount in summary["spent_on"].items()
    }
    used = summary["utilisation"].items()
    output.print_fields(
        {
            "jobs": f"{summary['jobs']:,}, over {format_duration(summary['duration'])}",
            "workers": f"{summary['workers']:,}",
            "cost": dollars(cost),
            **spent,
            "mean wait": f"{summary['mean_wait']:,.1f}s",
            "p95 wait": f"{summary['p95_wait']:,.1f}s",
            "utilisation": ", ".join(
                f"{name} {part:.0%}" for name, part in used if part is not None
            ),
            "preempted": count(preempted, "attempt") if preempted else None,
            "stopped": count(summary["stops"], "attempt") if summary["stops"] else None,
            "right-sized": _right_sized(summary),
            "late": count(summary["late"], "job") if summary["late"] else None,
            "failed": count(failed, "job") if failed else None,
        }
    )
