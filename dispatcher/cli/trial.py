"""`cloud-test`: proves that a pool works, by the daemon's own code on a store of its own."""

import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli.cloud import PoolOption, choose_pool
from dispatcher.cli.offline import ConfigFile, read_config
from dispatcher.cli.output import NO, AsJson, elapsed, fail, plain, print_json
from dispatcher.cli.private import PrivateDaemon
from dispatcher.client import ApiError, Client
from dispatcher.model.units import count, format_size, quote

if TYPE_CHECKING:
    from dispatcher.config import Config
    from drivers.contract import InstanceType

_ON_ITS_WAY = ("booting", "launching", "pool_starting", "slot_soon", "starting")
_FIXES = {
    "no_capacity": "Try again later, or name another type with --type.",
    "quota": "Ask the cloud for a higher quota; --dry-run shows the present ones.",
    "pool_error": "--dry-run names any permissions that are missing.",
    "timeout": "Check that this host can reach the worker's SSH port (the address, the route and "
    "the security group), and that the image runs its user data.",
    "boot_script": "Mend the pool's boot_script, or the image.",
    "gpu_fault": "Use an image with a working NVIDIA driver for this type.",
    "disappeared": "The console output may say why it stopped.",
}


class Report:
    """Says each finding as it comes, since a boot takes minutes."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._findings: list[dict[str, Any]] = []

    @property
    def ok(self) -> bool:
        return all(finding["ok"] for finding in self._findings)

    def add(self, ok: bool, subject: str, message: str) -> None:
        self._findings.append({"ok": ok, "subject": subject, "message": message})
        if not self._as_json:
            first, *rest = map(plain, message.splitlines() or [""])
            print(
                f"{'ok' if ok else 'FAILED':6}  {subject}: {first}", *rest, sep="\n\t", flush=True
            )

    def conclude(self) -> None:
        if self._as_json:
            print_json({"ok": self.ok, "findings": self._findings})
        raise typer.Exit(0 if self.ok else NO)


def cloud_test(
    config: ConfigFile,
    pool: PoolOption = None,
    instance_type: Annotated[
        str | None, typer.Option("--type", metavar="NAME", help="[default: the cheapest]")
    ] = None,
    image: Annotated[
        str | None, typer.Option(metavar="I", help="Run the job in this image, to test a pull too.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check identity, permissions and quotas.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Launch one instance, verify it, run a job on it, and terminate it."""
    loaded, report = read_config(config), Report(as_json)
    name = choose_pool(loaded, pool)
    if not (loaded.rules.pools[name].cloud or loaded.rules.pools[name].instance_types):
        fail(f"pool {name} launches nothing; `dispatcher workers` shows how its machines are")
    types = _types(loaded, name, instance_type, report)
    if dry_run:
        _preflight(loaded, name, types, report)
    elif report.ok:
        chosen = min(types, key=lambda listed: listed.price)
        needs_engine = not loaded.rules.pools[name].allow_processes
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _trial(config, name, chosen, _job(chosen, image), needs_engine, report)
    report.conclude()


def _types(
    config: "Config", pool: str, wanted: str | None, report: Report
) -> Sequence["InstanceType"]:
    from dispatcher.fleet.catalogs import types_of
    from dispatcher.fleet.pacing import patiently
    from drivers.contract import DriverError

    try:
        types = patiently(lambda: types_of(config, pool, keep=False))
    except DriverError as error:
        report.add(False, "catalog", f"{error}. List instance_types, or allow that call.")
        return ()
    if wanted and not (types := [listed for listed in types if listed.name == wanted]):
        fail(f"pool {pool} has no instance type {quote(wanted)}")
    return types


def _preflight(
    config: "Config", pool: str, types: Sequence["InstanceType"], report: Report
) -> None:
    from dispatcher.fleet.pacing import patiently
    from drivers.contract import DriverError, HasPreflight

    driver = config.drivers[pool]
    try:
        if not isinstance(driver, HasPreflight):
            report.add(True, "listing", count(len(patiently(driver.instances)), "instance"))
            return
        for finding in patiently(lambda: driver.preflight(types)):
            report.add(finding.ok, finding.subject, finding.message)
    except DriverError as error:
        report.add(False, "cloud", str(error))


def _job(chosen: "InstanceType", image: str | None) -> dict[str, Any]:
    resources = {"cpus": 0, "memory": "64MiB", "arch": chosen.arch, "gpu": int(bool(chosen.gpu))}
    return {"image": image, "command": ["uname", "-srm"], "resources": resources}


def _trial(
    config: Path,
    pool: str,
    chosen: "InstanceType",
    job: dict[str, Any],
    needs_engine: bool,
    report: Report,
) -> None:
    daemon = PrivateDaemon(config, f"--trial={pool}/{chosen.name}")
    with daemon as client:
        try:
            ended = _follow(client, client.submit(job).ids[0], report)
        except ApiError as error:
            report.add(False, "job", str(error))
            return
        launched = [worker for worker in client.workers(all=True) if worker["instance"]]
        _judge(client, ended, launched, needs_engine, report)
    if launched:
        left = daemon.trouble
        report.add(not left, "termination", left or f"{launched[0]['instance']} is confirmed gone")


def _follow(client: Client, id: str, report: Report) -> dict[str, Any]:
    """Until the job has ended, or waits for more than its worker."""
    launched = False
    while not (job := client.job(id, wait=0.2))["ended_at"]:
        if not launched and (workers := [w for w in client.workers() if w["instance"]]):
            launched, facts = True, "{instance} ({instance_type}, ${price:g}/h)"
            report.add(True, "launch", facts.format_map(workers[0]))
        if job["state"] == "queued" and job["reason"]["code"] not in _ON_ITS_WAY:
            client.cancel(ids=[id])
            break
    return job


def _judge(
    client: Client,
    job: dict[str, Any],
    launched: list[dict[str, Any]],
    needs_engine: bool,
    report: Report,
) -> None:
    reason = job["reason"]
    if not launched:
        report.add(False, "launch", f"{reason['message']} {_FIXES.get(reason['code'], '')}")
    elif not launched[0]["ready_at"]:
        report.add(False, "boot", _evidence(client, launched[0]))
    else:
        _verify(launched[0], needs_engine, report)
        if job["state"] == "succeeded":
            report.add(True, "job", f"it printed {client.logs(job['id']).decode().strip()}")
        else:
            report.add(False, "job", reason["message"])


def _evidence(client: Client, worker: dict[str, Any]) -> str:
    reason, deadline = worker["reason"], time.monotonic() + 5
    while (console := client.worker(worker["id"])["console"]) is None:
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    ending = (console or "").splitlines()[-15:]
    lines = [f"{reason['message']}. {_FIXES.get(reason['code'], '')}"]
    return "\n".join(lines + (["Its console ends:", *ending] if ending else []))


def _verify(worker: dict[str, Any], needs_engine: bool, report: Report) -> None:
    took = elapsed(worker["launched_at"], worker["ready_at"])
    has = f"{count(worker['cpus'], 'CPU')} and {format_size(worker['memory'])} of usable memory"
    report.add(True, "boot", f"it answered after {took}, with {has}")
    if engines := worker["engines"]:
        report.add(True, "engine", ", ".join(engines))
    elif needs_engine:
        report.add(False, "engine", "none works; install Docker, Podman or Apptainer in the image")
    for gpu in worker["gpus"]:
        facts = f"{gpu['model']}, driver {worker['driver_version']}, CUDA {worker['cuda']}"
        report.add(gpu["healthy"], "gpu", gpu["fault"] or facts)
