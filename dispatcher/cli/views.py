"""The commands that show jobs."""

import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from dispatcher.cli import output
from dispatcher.cli.apps import has_projections, print_projections
from dispatcher.cli.attempt_usage import print_usage
from dispatcher.cli.jobs import duration
from dispatcher.cli.output import AsJson, elapsed, print_json, print_table, printable
from dispatcher.cli.selection import selects
from dispatcher.client import Client, Selection, ranks
from dispatcher.model import arrays
from dispatcher.model.money import dollars
from dispatcher.model.units import approximate_size, count

JobId = Annotated[str, typer.Argument(metavar="ID", help="A job's id.")]

_ROWS_SHOWN = 100
_MARKET_WORDS = {"spot": " on spot", "on_demand": " on demand", "owned": " on a lab machine"}
_OUTCOME_WORDS = {None: "so far", "cancelled": "stopped"}
_OPTIONS_SHOWN = 8
_PHASE_WORDS = {"prepare": "is being prepared", "run": "runs", "upload": "uploads its outputs"}


@selects(required=False)
def jobs(
    client: Client,
    selection: Selection,
    silent_for: Annotated[
        str | None,
        typer.Option(metavar="D", help="Only running jobs that have printed nothing for so long."),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Only the N newest jobs. [default: 100, or with --json all]"
        ),
    ] = None,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Write the finished ones as a workload for `simulate`.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List jobs, oldest first, with their parameters, and for an admin their users."""
    silence = duration("--silent-for", silent_for)
    if as_csv and (as_json or limit or silent_for):
        output.fail("--csv cannot be combined with --json, --limit or --silent-for")
    if as_csv:
        print(client.workload(**selection), end="")
        return
    limit = limit or (None if as_json else _ROWS_SHOWN)
    if silence is None:
        found = list(client.jobs(limit=limit, newest_first=True, **selection))[::-1]
        total = client.counts(**selection).total() if len(found) == limit else len(found)
    else:
        selection.setdefault("states", ["running"])
        since = datetime.now(UTC).timestamp() - silence
        silent = [job for job in client.jobs(**selection) if _silent_since(job, since)]
        found = silent[-limit:] if limit else silent
        total = len(silent)
    if as_json:
        print_json({"items": found, "total": total})
        return
    _print_jobs(found, with_users=client.sees_all_users())
    if total > len(found):
        output.say(f"these are the newest {len(found):,} of {total:,}; --limit shows more")


def _silent_since(job: dict[str, Any], since: float) -> bool:
    """Return whether the job's program runs, and has printed nothing after the time `since`.

    A program that has never printed has been silent since it started. A gang is silent only if all
    its ranks are.
    """
    heard: dict[int, float] = {}
    for each in job["attempts"]:
        if each["phase"] == "run" and (at := each["last_output_at"] or each["started_at"]):
            number = each["number"]
            heard[number] = max(heard.get(number, 0), datetime.fromisoformat(at).timestamp())
    return any(at <= since for at in heard.values())


def _print_jobs(found: list[dict[str, Any]], with_users: bool) -> None:
    """Print a table of jobs. Parameters hold spaces, so they come last, where awk can skip them."""
    header = ["id", "name", "state", "exit", "type", "worker", "gpus", "time", "cost", "reason"]
    rows = [list(_job_row(job)) for job in found]
    further = {}
    if with_users:
        further["user"] = [job["user"] for job in found]
    if any(job["parameters"] for job in found):
        further["parameters"] = [_parameters(job["parameters"]) for job in found]
    for title, cells in further.items():
        header.append(title)
        for row, cell in zip(rows, cells, strict=True):
            row.append(cell)
    print_table(header, rows)


def _parameters(element: arrays.Element | None) -> str | None:
    """Return a job's parameters as text, or its index if its array gives it nothing else."""
    if not element:
        return None
    return arrays.describe(element) or f"index={element['index']}"


def _job_row(job: dict[str, Any]) -> tuple[object, ...]:
    run = ranks.of_run(job, job["attempts"][-1]["number"]) if job["attempts"] else [{}]
    last = run[0]
    ends = [each.get("ended_at") for each in run]
    gpus = sum(map(_gpus_held, run))
    reason = None
    if job["reason"]:
        reason = job["reason"]["code"]
    elif job["reused"]:
        reason = "reused"
    return (
        job["id"],
        job["name"],
        job["state"],
        job["exit_code"],
        last.get("instance_type"),
        f"{last['worker']}+{len(run) - 1}" if len(run) > 1 else last.get("worker"),
        f"{gpus:g}" if gpus else None,
        elapsed(last.get("started_at"), max(filter(None, ends)) if all(ends) else None),
        dollars(job["cost"]),
        reason,
    )


def _gpus_held(attempt: dict[str, Any]) -> float:
    """Count a shared GPU as the attempt's part of it."""
    if not attempt.get("gpus"):
        return 0
    asked: float = attempt["asked"]["gpus"]
    return asked if asked < 1 else len(attempt["gpus"])


def show(id: JobId, as_json: AsJson = False) -> None:
    """Show one job, its outputs, and its attempts, with what they were given and what they used."""
    client = Client()
    job = client.job(id)
    if as_json:
        print_json(job)
        return
    output.print_fields(
        {
            **{key: job[key] for key in ("id", "name", "app", "submission", "state")},
            "reason": job["reason"]["message"] if job["reason"] else None,
            "exit code": job["exit_code"],
            "cancelled by": job["cancelled_by"],
            "rerun of": job["rerun_of"],
            "parameters": shlex.join(f"{k}={v}" for k, v in (job["parameters"] or {}).items()),
            "image": job["spec"].get("image"),
            "command": shlex.join(job["spec"].get("command", ())),
            **{
                f"step {number}": shlex.join(step.get("command", ()))
                for number, step in enumerate(job["spec"].get("steps", ()), 1)
            },
            "labels": " ".join(f"{key}={value}" for key, value in job["labels"].items()),
            "nodes": job["spec"].get("nodes"),
            "priority": job["priority"],
            "submitted": job["submitted_at"],
            "ran": _story(job),
            "cost": dollars(job["cost"]),
            "reuse": job["reuse"]["message"] if job["reuse"] else None,
        }
    )
    if job["outputs"]:
        print()
        rows = ((f["path"], f["url"], f"{f['size']:,}", f["sha256"]) for f in job["outputs"])
        print_table(("output", "url", "bytes", "sha256"), rows)
        for file in job["outputs"]:
            if other := file["replaced_by"]:
                print(printable(f"{file['url']} has since been overwritten by {other}"))
        if removed := sum(file["removed"] for file in job["outputs"]):
            print(f"no longer kept: {count(removed, 'output')}")
    if job["attempts"]:
        print()
        header = (
            "attempt",
            "worker",
            "type",
            "variant",
            "started",
            "time",
            "outcome",
            "exit",
            "peak memory",
            "gpus",
        )
        print_table(header, (_attempt_row(job, each) for each in job["attempts"]))
        for attempt in job["attempts"]:
            if attempt["message"] and attempt["message"] != (job["reason"] or {}).get("message"):
                print(printable(f"attempt {ranks.label(job, attempt)}: {attempt['message']}"))
        print_usage(
            [{**each, "number": ranks.label(job, each)} for each in job["attempts"]],
            client.usage_series(job["id"]),
        )
    given = [
        row
        for attempt in job["attempts"]
        for row in _given_rows(ranks.label(job, attempt), attempt)
    ]
    if given:
        print()
        print_table(("attempt", "was given", "from", "digest or version"), given)


def _story(job: dict[str, Any]) -> str | None:
    """Return where a job of several attempts, one after another, has run, and what ended each."""
    started = [
        {**each, "outcome": ranks.deciding(job, each["number"])["outcome"]}
        for each in ranks.of_rank(job)
        if each["started_at"]
    ]
    if len(started) < 2 or job["spec"].get("replicas"):
        return None
    parts = (
        f"{elapsed(each['started_at'], each['ended_at'])}{_MARKET_WORDS.get(each['market'], '')}"
        f" ({_OUTCOME_WORDS.get(each['outcome'], each['outcome'])})"
        for each in started
    )
    return ", then ".join(parts)


def _given_rows(label: str, attempt: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    """Yield a row for each image, input and checkpoint that the attempt was given."""
    for image in attempt["images"]:
        own = f"{image['id']} (the worker's own)" if image["id"] else None
        yield label, "image", image["name"], image["digest"] or own
    for file in filter(None, [*attempt["inputs"], attempt["checkpoint"]]):
        version = f"sha256:{file['sha256']}" if file["sha256"] else file["version"]
        yield label, file["path"], file["url"], version


def _attempt_row(job: dict[str, Any], attempt: dict[str, Any]) -> tuple[object, ...]:
    peak_memory = (attempt["usage"] or {}).get("memory")
    return (
        ranks.label(job, attempt),
        attempt["worker"],
        attempt["instance_type"],
        attempt["variant"],
        attempt["started_at"],
        elapsed(attempt["started_at"], attempt["ended_at"]),
        "outvoted" if attempt["outvoted"] else attempt["outcome"],
        attempt["exit_code"],
        approximate_size(peak_memory) if peak_memory else None,
        ",".join(attempt["gpus"]),
    )


def why(id: JobId, as_json: AsJson = False) -> None:
    """Say why a job is waiting, why it ended as it did, or why it was not reused."""
    client = Client()
    job = client.job(id)
    projections = client.projections(id)
    if as_json:
        about = {key: job[key] for key in ("id", "state", "reason", "reuse")}
        print_json(about | {"projections": projections["items"], "late": projections["late"]})
        return
    if reason := job["reason"]:
        print(printable(f"{job['state']} ({reason['code']}): {reason['message']}"))
    else:
        run = ranks.of_run(job, job["attempts"][-1]["number"])
        last = next((each for each in run if not each["ended_at"]), run[0])
        gpus = f", with {', '.join(last['gpus'])}" if last["gpus"] else ""
        where = f"on {last['worker']} ({last['instance_type']}){gpus}"
        if len(run) > 1:
            workers = ", ".join(each["worker"] for each in run)
            where = f"on {len(run)} nodes: {workers} ({last['instance_type']})"
        if last["variant"] != "default":
            where += f", as variant {last['variant']}"
        line = f"{job['state']}: It {_PHASE_WORDS.get(last['phase'], 'ran')} {where}."
        if last["ended_at"] and not job["ended_at"]:
            line += " Its outputs are being published."
        print(line)
    if job["reuse"]:
        print(printable(job["reuse"]["message"]))
    options = projections["items"]
    if has_projections(options) and (len(options) > 1 or not job["ended_at"]):
        print()
        is_late = projections["late"] and not job["ended_at"]
        print_projections("current options, best first", options[:_OPTIONS_SHOWN], is_late)
