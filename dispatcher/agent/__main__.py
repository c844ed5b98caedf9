"""Serves one connection from a dispatcher, on standard input and output."""

import sys
from pathlib import Path

from .session import serve


def main() -> None:
    serve(Path(sys.argv[1]).absolute())


if __name__ == "__main__":
    main()
