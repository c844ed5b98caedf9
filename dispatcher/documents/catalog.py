"""Reads and writes a catalog, which is a CSV file of instance types and their prices."""

import csv
import io
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field

from dispatcher.documents.tables import Row, read_table
from dispatcher.documents.validate import Invalid, validate
from dispatcher.model import fields, versions
from dispatcher.model.fields import Section
from dispatcher.model.units import MiB
from drivers.contract import GpuListing, InstanceType

GB = 10**9

_Amount = Annotated[fields.Number, Field(ge=0, le=10**9)]
_Positive = Annotated[_Amount, Field(gt=0)]


def _capability_or_target(text: str) -> str:
    """Normalise a CUDA capability or an AMD target.

    A spreadsheet treats a capability as a number, and saves 9.0 as 9, or 8.6 as 8,6.
    """
    if text.lower().startswith("gfx"):
        return text.lower()
    return versions.check_version(f"{text}.0" if text.isdecimal() else text.replace(",", "."))


class _CsvRow(Section):
    """One row of a catalog. The fields are its columns, in the order in which they are written."""

    name: fields.Name
    arch: fields.Arch = "amd64"
    cpus: _Positive
    memory_mib: _Positive
    local_disk_gb: _Amount = 0
    gpus: Annotated[fields.Whole, Field(ge=0, le=1024)] = 0
    gpu_stack: Annotated[str, fields.Lowercase] = "cuda"
    gpu_model: fields.ShortText | None = None
    gpu_memory_mib: _Amount = 0
    gpu_capability: Annotated[str, fields.scalar(_capability_or_target)] | None = None
    price: _Amount
    spot_price: _Amount | None = None

    def listing(self) -> InstanceType:
        """Return the instance type that the row describes."""
        amd = self.gpu_stack == "rocm"
        gpu = GpuListing(
            count=self.gpus,
            model=self.gpu_model,
            memory=round(self.gpu_memory_mib * MiB) or None,
            capability=None if amd else self.gpu_capability,
            target=self.gpu_capability if amd else None,
            stack=self.gpu_stack,
        )
        return InstanceType(
            name=self.name,
            arch=self.arch,
            cpus=self.cpus,
            memory=round(self.memory_mib * MiB),
            local_disk=round(self.local_disk_gb * GB),
            gpu=gpu if self.gpus else None,
            price=self.price,
            spot_price=self.spot_price,
        )


COLUMNS = tuple(_CsvRow.model_fields)
_REQUIRED = [name for name, field in _CsvRow.model_fields.items() if field.is_required()]
_TEXT = ("name", "arch", "gpu_stack", "gpu_model", "gpu_capability")


def read_catalog(data: bytes) -> list[InstanceType]:
    """Parse a catalog. Raises `Unreadable` or `Invalid`, also if it lists no instance type."""
    found: dict[str, InstanceType] = {}
    numeric = [name for name in COLUMNS if name not in _TEXT]
    for row in read_table(data, _REQUIRED, COLUMNS, numeric):
        listed = _checked(row).listing()
        if found.setdefault(listed.name, listed) != listed:
            raise Invalid(f"line {row.line}: {listed.name} is there twice, differently; keep one")
    if not found:
        raise Invalid("it lists no instance type")
    return list(found.values())


def _checked(row: Row) -> _CsvRow:
    try:
        line = validate(_CsvRow, {name: row.cells[name] for name in COLUMNS if name in row.cells})
    except Invalid as error:
        raise Invalid(f"line {row.line}: {error.mistakes[0]}") from None
    if line.gpus and line.gpu_stack not in ("cuda", "rocm"):
        raise Invalid(f"line {row.line}: gpu_stack: use cuda or rocm")
    if (line.gpu_capability or "").startswith("gfx") and line.gpu_stack != "rocm":
        raise Invalid(f"line {row.line}: gpu_stack: {line.gpu_capability} is AMD's; write rocm")
    return line


def catalog_rows(types: Iterable[InstanceType]) -> list[dict[str, object]]:
    """Return each instance type's cells by column, sorted by name."""
    return [_row(listed) for listed in sorted(types, key=lambda listed: listed.name)]


def write_catalog(types: Iterable[InstanceType]) -> str:
    """Return the instance types as CSV that `read_catalog` can read back."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(catalog_rows(types))
    return text.getvalue()


def _row(listed: InstanceType) -> dict[str, object]:
    gpu = listed.gpu or GpuListing(count=0)
    return {
        "name": listed.name,
        "arch": listed.arch,
        "cpus": _short(listed.cpus),
        "memory_mib": _short(listed.memory / MiB),
        "local_disk_gb": _short(listed.local_disk / GB),
        "gpus": gpu.count,
        "gpu_stack": gpu.stack if gpu.count else None,
        "gpu_model": gpu.model,
        "gpu_memory_mib": _short((gpu.memory or 0) / MiB),
        "gpu_capability": gpu.capability or gpu.target,
        "price": listed.price,
        "spot_price": listed.spot_price,
    }


def _short(number: float) -> float:
    return int(number) if number == int(number) else number


def included(types: Iterable[InstanceType], patterns: Sequence[str]) -> list[InstanceType]:
    """Return the types whose names match a glob, ignoring case, or all if there are no globs."""
    return [listed for listed in types if is_included(listed.name, patterns)]


def is_included(name: str, patterns: Sequence[str]) -> bool:
    """Return whether a type's name matches a glob, ignoring case, or there are no globs."""
    return not patterns or any(fnmatchcase(name.lower(), each.lower()) for each in patterns)
