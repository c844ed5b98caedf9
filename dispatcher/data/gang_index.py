"""The index of a gang's checkpoint, which says which ranks' parts belong together.

A save is one tar file for each rank that has written anything. The parts are put in place first,
under names that no save uses, and the index is replaced last. So a save is whole or absent.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, Field

from dispatcher.data.contract import Entry
from dispatcher.data.storage import identity_of
from dispatcher.model.urls import Place

SLOTS = 4
"""The names that a rank's parts take turns at: for two saves, its last part, and an upload."""


class Part(BaseModel, frozen=True):
    """One rank's tar file."""

    slot: Annotated[int, Field(ge=0, lt=SLOTS)]
    size: int
    sha256: str


Save = dict[int, Part]
"""The parts of one save, by rank."""


class Index(BaseModel):
    """A gang's saves, and what is known of its current run."""

    saves: list[Save] = []
    """The latest save, and the one before."""
    run: int = 0
    writers: set[int] = set()
    """The ranks without whose part a save of this run would lack something."""
    last_parts: dict[int, Part | None] = {}
    """What each rank of this run left when it ended. None stands for no files."""
    has_news: bool = False
    """Whether any of `last_parts` is worth a new save."""

    def last_save(self) -> Save | None:
        """Return the save that the ranks' last parts make, if every writer has left one."""
        if self.has_news and self.writers <= self.last_parts.keys():
            return {rank: part for rank, part in self.last_parts.items() if part}
        return None

    def whole_saves(self) -> list[Save]:
        """Return all that can be restored, newest first."""
        return list(filter(None, [self.last_save(), *self.saves]))

    def add(self, save: Save, failed: Collection[str]) -> None:
        """Make a save the latest, and keep one before it from which no attempt failed to resume."""
        unwanted = {identity(save), *failed}
        self.saves = [save, *[each for each in self.saves if identity(each) not in unwanted][:1]]

    def end_run(self, failed: Collection[str]) -> None:
        """Turn the ranks' last parts into a save, or drop them if one is missing."""
        if save := self.last_save():
            self.add(save, failed)
        self.last_parts = {}
        self.has_news = False

    def parts_of(self, rank: int) -> Iterator[Part]:
        """Yield each part of a rank that is in use."""
        yield from (save[rank] for save in self.saves if rank in save)
        if last := self.last_parts.get(rank):
            yield last

    def free_slots(self, rank: int) -> list[int]:
        """Return the slots that hold no part of this rank's that is in use."""
        return sorted(set(range(SLOTS)) - {part.slot for part in self.parts_of(rank)})


def name_of(rank: int) -> str:
    """Return the name under which a rank's part is listed."""
    return f"rank-{rank}.tar"


def identity(save: Save) -> str:
    """Return the digest by which an attempt reports that it resumed from this save."""
    return identity_of([Entry(name_of(r), part.size, "", part.sha256) for r, part in save.items()])


def index_place(checkpoint: Place) -> Place:
    """Return where the index is, given where a single job's checkpoint would be."""
    return replace(checkpoint, path=f"{checkpoint.path.removesuffix('.tar')}.json")


def part_place(checkpoint: Place, rank: int, slot: int) -> Place:
    """Return where a part is, given where a single job's checkpoint would be."""
    stem = checkpoint.path.removesuffix(".tar")
    return replace(checkpoint, path=f"{stem}.rank-{rank}.{slot}.tar")


def part_at(checkpoint: Place, url: str) -> Place | None:
    """Return the place that a URL names, if that is a part of this checkpoint."""
    if found := re.search(r"\.rank-([0-9]{1,6})\.([0-9])\.tar$", url):
        place = part_place(checkpoint, int(found[1]), int(found[2]))
        return place if str(place) == url else None
    return None
