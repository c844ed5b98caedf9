"""Measures rows, and prints the median of each figure beside its target.

The exit code is 1 if a row's work was not really done. A missed target is only reported.
"""

import argparse
import math
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.registry import ROWS
from benchmarks.rig import databases, stalls
from benchmarks.rig.children import until
from benchmarks.rows import Failed, Figure, Row, Run
from dispatcher.client import ClientError


def main() -> int:
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    # The daemon and the stubs inherit this, and each holds a socket for every worker.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    results, failures = [], {}
    for name in options.rows or ROWS:
        try:
            runs = [_run(ROWS[name], number + 1, options) for number in range(options.runs)]
        except (Failed, ClientError, OSError) as error:
            failures[name] = str(error)
        else:
            results += report.summarise(name, runs)
    print((report.as_json if options.json else report.as_table)(results, failures, options.scale))
    return 1 if failures else 0


def _run(row: Row, number: int, options: argparse.Namespace) -> list[Figure]:
    print(f"{row.name}: run {number} of {options.runs}", file=sys.stderr)
    profile = options.profile / f"{row.name}-{number}" if options.profile else None
    directory = Path(tempfile.mkdtemp(prefix="dispatcher-bench-"))
    try:
        with databases.fresh(options.database) as database:
            return list(row.measure(Run(directory, options.scale, profile, database)))
    finally:
        # A supervisor that has outlived its daemon may still be writing there.
        until(lambda: _remove(directory), f"{directory} to be removed")


def _remove(directory: Path) -> bool:
    shutil.rmtree(directory, ignore_errors=True)
    return not directory.exists()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=_epilog(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="all by default")
    add("--runs", type=int, default=3, metavar="N", help="of each row; 3 by default")
    add("--scale", type=float, default=1, metavar="F", help="multiplies counts, for a quick look")
    add("--database", metavar="URL", help="a PostgreSQL to use in place of SQLite")
    add("--json", action="store_true")
    add("--profile", type=Path, metavar="DIR", help="for py-spy's folded stacks of the daemon")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.runs < 1 or not 0 < options.scale < math.inf:
        parser.error("--runs and --scale must be above 0")
    if options.profile and not shutil.which("py-spy"):
        parser.error("--profile needs py-spy on the PATH; try pip install py-spy")
    return options


def _epilog() -> str:
    width = max(map(len, ROWS))
    abouts = {name: (row.measure.__doc__ or "").partition("\n")[0] for name, row in ROWS.items()}
    rows = "\n".join(f"  {name:{width}}  {about}" for name, about in abouts.items())
    return (
        f"rows:\n{rows}\n\n{stalls.__doc__}\n"
        "Stores are made under TMPDIR. Point that at a real disk, or commits cost nothing."
    )


if __name__ == "__main__":
    sys.exit(main())
