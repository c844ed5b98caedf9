"""The commands that show workers, and drain, hold, resume and terminate them."""

from typing import Annotated, Any

import typer

from dispatcher.cli import output
from dispatcher.cli.output import AsJson, print_json, print_table, printable
from dispatcher.client import Client
from dispatcher.client.operations import WorkerAction
from dispatcher.model.money import dollars
from dispatcher.model.units import count, format_size

WorkerId = Annotated[str, typer.Argument(metavar="ID", help="A worker's id.")]

app = typer.Typer()


@app.callback(invoke_without_command=True)
def workers(
    context: typer.Context,
    all: Annotated[
        bool, typer.Option("--all", help="Include those of the last 1,000 workers that are gone.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List workers, or show, drain, hold or terminate one."""
    if context.invoked_subcommand:
        return
    found = Client().workers(all=all)
    if as_json:
        print_json({"items": found})
    else:
        _print_table(found)


def _print_table(found: list[dict[str, Any]]) -> None:
    header = "id", "pool", "type", "state", "mode", "running", "gpus", "price", "cost", "address"
    print_table((*header, "reason"), map(_worker_row, found))


def _worker_row(worker: dict[str, Any]) -> tuple[object, ...]:
    healthy = sum(gpu["healthy"] for gpu in worker["gpus"])
    total = len(worker["gpus"])
    return (
        worker["id"],
        worker["pool"],
        worker["instance_type"],
        worker["state"],
        worker["mode"],
        worker["running"],
        f"{healthy}/{total}" if healthy < total else total or None,
        f"${worker['price']:g}/h{' spot' if worker['spot'] else ''}",
        dollars(worker["cost"]),
        worker["address"],
        _message(worker["reason"] or worker["mode_reason"])
        or worker["gpu_fault"]
        or "; ".join(f"barred {_describe_bar(each)}" for each in worker["barred"])
        or " ".join(worker["warnings"]),
    )


def _describe_bar(bar: dict[str, str | None]) -> str:
    work = (
        f"{bar['app'] or 'jobs with no app'} ({bar['variant']})" if bar["variant"] else "all work"
    )
    whose = f" of {bar['user']}" if bar["user"] else ""
    return f"from {work}{whose} until {bar['until']}"


@app.command("show")
def show(id: WorkerId, as_json: AsJson = False) -> None:
    """Show one worker, its GPUs, its jobs, and the console output of a failed boot."""
    client = Client()
    worker = client.worker(id)
    if as_json:
        print_json(worker)
        return
    gpus = worker.pop("gpus")
    console = worker.pop("console")
    worker.update(
        reason=_message(worker["reason"]),
        mode_reason=_message(worker["mode_reason"]),
        spot="yes" if worker["spot"] else None,
        queued="yes" if worker["queued"] else None,
        price=f"${worker['price']:g}/h",
        cost=dollars(worker["cost"]),
        memory=format_size(worker["memory"]),
        memory_given=format_size(worker["memory_given"]),
        disk=worker["disk"] and format_size(worker["disk"]),
        reliable="yes" if worker["reliable"] else None,
        trusted="yes" if worker["trusted"] else None,
        barred="; ".join(map(_describe_bar, worker["barred"])),
        warnings=" ".join(worker["warnings"]),
        engines=", ".join(worker["engines"] or ()),
        idle_gpu_jobs=", ".join(each["job"] for each in worker["idle_gpu_jobs"]),
    )
    output.print_fields({key.replace("_", " "): value for key, value in worker.items()})
    print_gpus(gpus)
    jobs = _jobs_on(client, id) if worker["running"] else []
    if jobs:
        print()
        print_table(("job", "name", "user", "phase", "time"), jobs)
    if console:
        print("\nconsole:", *(printable(line) for line in console.splitlines() if line), sep="\n  ")


def _jobs_on(client: Client, id: str) -> list[tuple[object, ...]]:
    return [
        (job["id"], job["name"], job["user"], each["phase"], output.elapsed(each["started_at"]))
        for job in client.jobs(states=["running"])
        for each in job["attempts"]
        if each["worker"] == id and not each["ended_at"]
    ]


@app.command()
def drain(
    id: WorkerId,
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Wait until it is empty. Exit with 1 if it is resumed first."),
    ] = False,
    move: Annotated[
        bool, typer.Option("--move", help="Stop its jobs now, to carry on elsewhere.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Give a worker no more jobs, and terminate it once it is empty, unless the lab owns it."""
    client = Client()
    worker = client.command_worker(id, "drain", move=move)
    if wait and worker["running"]:
        output.say(f"waiting for {count(worker['running'], 'attempt')} on {id} to end")
        worker = client.wait_until_drained(id)
    _print_worker(worker, as_json)
    if wait and worker["running"]:
        output.fail(f"the drain was ended, and {id} takes work again", output.EXIT_FAILURE)


@app.command()
def hold(id: WorkerId, as_json: AsJson = False) -> None:
    """Give a worker no more jobs, and keep it running, and billed, until told otherwise."""
    _command(id, "hold", as_json)


@app.command()
def resume(id: WorkerId, as_json: AsJson = False) -> None:
    """End a drain or a hold."""
    _command(id, "resume", as_json)


@app.command()
def terminate(id: WorkerId, as_json: AsJson = False) -> None:
    """Terminate a worker now. Its jobs run again elsewhere."""
    _command(id, "terminate", as_json)


@app.command()
def retest(id: WorkerId, as_json: AsJson = False) -> None:
    """Release a worker's GPUs from quarantine if they now pass, and forget its failures."""
    _command(id, "retest", as_json)


def _command(id: str, action: WorkerAction, as_json: bool) -> None:
    _print_worker(Client().command_worker(id, action), as_json)


def _print_worker(worker: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(worker)
    else:
        _print_table([worker])


def _message(reason: dict[str, str] | None) -> str | None:
    return reason["message"] if reason else None


def print_gpus(gpus: list[dict[str, Any]]) -> None:
    """Print a blank line and a table of the GPUs, unless there are none."""
    if gpus:
        print()
        rows = (
            (
                g["uuid"],
                g["model"],
                g["memory"] and format_size(g["memory"]),
                g["capability"] or g["target"],
                g["busy"],
                g["fault"],
            )
            for g in gpus
        )
        print_table(("gpu", "model", "memory", "capability or target", "used by", "fault"), rows)
