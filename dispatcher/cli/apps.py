"""`dispatcher apps`, and the table of projections that `why` and `explain` share."""

from collections.abc import Sequence
from typing import Any

from dispatcher.cli.output import AsJson, print_json, print_table, printable
from dispatcher.client import Client
from dispatcher.model.money import dollars
from dispatcher.model.units import approximate_size, count, format_duration, format_size

_BASIS_WORDS = {
    "variant": "of this variant",
    "model": "on this model",
    "instance_type": "on this type",
}


def apps(as_json: AsJson = False) -> None:
    """Show each app's learned speeds, its cost per job, and requests far above its use."""
    found = Client().apps()
    if as_json:
        print_json({"items": found})
        return
    header = (
        "app",
        "variant",
        "type",
        "model",
        "succeeded",
        "failed",
        "speed",
        "time",
        "cost per job",
    )
    print_table(header, (_row(app["name"], each) for app in found for each in app["hardware"]))
    if lines := [advice(each) for app in found for each in app["oversized"]]:
        print("", *map(printable, lines), sep="\n")


def _row(app: str, row: dict[str, Any]) -> tuple[object, ...]:
    return (
        app,
        row["variant"],
        row["instance_type"],
        row["model"],
        row["succeeded"],
        row["failed"],
        f"{row['speed']:.2f}",
        format_duration(row["mean_runtime"]) if row["succeeded"] else "-",
        dollars(row["cost_per_job"]) if row["succeeded"] else "-",
    )


def advice(row: dict[str, Any]) -> str:
    """Return the sentence about one oversized request."""
    resource = row["resource"]
    kind = " ".join(filter(None, (row["app"], row["step"]))) or "a job with no app"
    variant = "" if row["variant"] == "default" else f" ({row['variant']})"
    show = format_size if "memory" in resource else lambda amount: f"{round(amount, 2):g}"
    peak = (approximate_size if "memory" in resource else show)(row["most_used"])
    asks = f"{row['user']}: {kind}{variant} asks for {resource}: {show(row['asked'])}"
    used = f"the most that any of {count(row['jobs'], 'job')} used was {peak}"
    remedy = f"; {show(row['enough'])} would do" if row["enough"] < row["asked"] else ""
    return f"{asks}, and {used}{remedy}."


def type_name(choice: dict[str, Any]) -> str:
    """Return an option's instance type, followed by "(spot)" if the option is a spot offer."""
    return f"{choice['instance_type']}{' (spot)' if choice.get('spot') else ''}"


def has_projections(options: Sequence[dict[str, Any]]) -> bool:
    """Return whether any option has a projected run time or a variant, and not only a price."""
    return any(each["projected_runtime"] or each["variant"] != "default" for each in options)


def print_projections(heading: str, options: Sequence[dict[str, Any]], late: bool) -> None:
    """Print a job's options as a table whose first column is titled `heading`.

    `late` says that no option is projected to meet the job's deadline.
    """
    header = heading, "pool", "price", "variant", "time", "cost", "speed from"
    width = len(header) if has_projections(options) else 3
    print_table(header[:width], (_projection(each)[:width] for each in options))
    if late:
        print("No option is projected to meet the deadline, so the fastest comes first.")


def _projection(option: dict[str, Any]) -> tuple[object, ...]:
    seconds = option["projected_runtime"]
    basis = _BASIS_WORDS.get(option["basis"])
    return (
        type_name(option),
        option["pool"],
        f"${option['price']:g}/h",
        option["variant"],
        format_duration(seconds) if seconds else seconds,
        dollars(option["projected_cost"]) if seconds else seconds,
        f"{count(option['samples'], 'job')} {basis}" if basis else "the declared speed",
    )
