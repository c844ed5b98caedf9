"""The options of `cloud-test`, and the checks that it makes without launching anything."""

import difflib
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dispatcher.cli.cloud import PoolOption, choose_pool
from dispatcher.cli.cloud_test.findings import Findings
from dispatcher.cli.offline import ConfigFile, read_config
from dispatcher.cli.output import AsJson, fail
from dispatcher.model.units import count, quote

if TYPE_CHECKING:
    from dispatcher.config import Config
    from drivers.contract import InstanceType


def cloud_test(
    config: ConfigFile,
    pool: PoolOption = None,
    instance_type: Annotated[
        str | None,
        typer.Option(
            "--type", metavar="NAME", help="The instance type to launch. [default: the cheapest]"
        ),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(
            metavar="I",
            help="Run the jobs in this image, which needs sh. "
            "[default: python:3-slim on a GPU type, and otherwise none]",
        ),
    ] = None,
    spot: Annotated[
        bool, typer.Option("--spot", help="Launch it as spot, and check the notice endpoint.")
    ] = False,
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Where to put a few small files. [default: the first bucket or file root]",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write what it saw, with no secret, for a bug report."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only check identity, permissions, quotas and storage."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Launch one instance, check that it has what a real job needs, and terminate it."""
    from dispatcher.cli.cloud_test import bug_report, folder, lifecycle

    loaded = read_config(config)
    findings = Findings(as_json)
    name = choose_pool(loaded, pool)
    rules = loaded.rules.pools[name]
    if not (rules.cloud or rules.instance_types):
        fail(f"pool {name} launches nothing; `dispatcher workers` shows the state of its machines")
    place = folder.choose(loaded.data.storage, storage)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with bug_report.written_to(report, loaded, name, findings):
        types = _types(loaded, name, instance_type, findings)
        chosen = min(types, key=lambda listed: listed.price, default=None)
        settings = lifecycle.Settings(name, chosen, image, spot, place) if chosen else None
        if dry_run:
            if settings:
                lifecycle.announce_cost(
                    loaded, settings, findings, "nothing now; without --dry-run, "
                )
            _preflight(loaded, name, types, findings)
            if place and folder.is_writable(loaded, place, findings):
                findings.passed("storage", f"the daemon can write in {place}")
        elif settings:
            lifecycle.run(config, loaded, settings, findings)
    findings.conclude()


def _types(
    config: "Config", pool: str, wanted: str | None, findings: Findings
) -> Sequence["InstanceType"]:
    """Return the pool's instance types, or only the `wanted` one. Having none is a failed check."""
    from dispatcher.fleet.catalogs import types_of
    from dispatcher.fleet.rate_limit import with_retries
    from drivers.contract import DriverError

    try:
        types = with_retries(lambda: types_of(config, pool, keep=False))
    except DriverError as error:
        findings.failed("catalog", str(error), "List instance_types, or allow that call.")
        return ()
    names = [listed.name for listed in types]
    if wanted and wanted not in names:
        close = difflib.get_close_matches(wanted, names, n=3, cutoff=0)
        fail(f"pool {pool} has no instance type {quote(wanted)}; the nearest: {', '.join(close)}")
    types = [listed for listed in types if wanted in (None, listed.name)]
    if not types:
        findings.failed("catalog", "it has no instance type", "Widen the pool's include.")
    return types


def _preflight(
    config: "Config", pool: str, types: Sequence["InstanceType"], findings: Findings
) -> None:
    """Run the driver's preflight checks, or only list its instances if it has no such checks."""
    from dispatcher.fleet.rate_limit import with_retries
    from drivers.contract import DriverError, HasPreflight

    driver = config.drivers[pool]
    try:
        if not isinstance(driver, HasPreflight):
            findings.passed("listing", count(len(with_retries(driver.instances)), "instance"))
            return
        for finding in with_retries(lambda: driver.preflight(types)):
            if finding.tried:
                findings.add(finding.ok, finding.subject, finding.message)
            else:
                findings.skipped(finding.subject, finding.message)
    except DriverError as error:
        findings.failed("cloud", str(error), "Check the credentials and the pool's options.")
