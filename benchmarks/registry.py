"""Every row, in the order of the table."""

from benchmarks import (
    backlog,
    bill,
    commands,
    containers,
    dashboard,
    failover,
    fleet,
    latency,
    neighbours,
    peers,
    planner,
    polls,
    projects,
    sizing,
    soak,
    spot,
    submits,
    throughput,
    transfers,
    usage,
    variants,
)
from benchmarks.rows import Row

_MODULES = (
    latency,
    throughput,
    peers,
    containers,
    fleet,
    submits,
    polls,
    neighbours,
    backlog,
    failover,
    commands,
    usage,
    dashboard,
    transfers,
    projects,
    planner,
    bill,
    variants,
    soak,
    sizing,
    spot,
)

ROWS: dict[str, Row] = {row.name: row for module in _MODULES for row in module.ROWS}
