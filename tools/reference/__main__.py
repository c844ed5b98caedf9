"""Writes the generated pages into docs/reference. `make docs` runs this."""

import sys

from tools.reference.markdown import Incomplete
from tools.reference.pages import pages

try:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
except Incomplete as error:
    sys.exit(str(error))
