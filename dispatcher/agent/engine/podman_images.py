"""Remembers what Podman has said of an image, for as long as its list of images is unchanged.

Each question to Podman starts a process, which takes half as long as a container's whole start. A
supervisor serves one attempt after another, and so need not ask again for the same image.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .podman import Podman

_answers: dict[bytes, dict[str, dict[str, Any]]] = {}
"""The details of images by their references, under the one list of images that they hold for."""


def details_of_image(reference: str, storage: str) -> dict[str, Any]:
    """Return what `image inspect` says, or raise. `storage` is Podman's graph root."""
    try:
        listing = b"".join(map(Path.read_bytes, Path(storage).glob("*-images/images.json")))
    except OSError:
        listing = b""
    if listing not in _answers:
        _answers.clear()
    answers = _answers.setdefault(listing, {})
    if reference in answers:
        return answers[reference]
    details = Podman.details_of("image", reference)
    # What a short name, or an image in an additional store, stands for depends on other files.
    names = [*(details.get("RepoTags") or ()), *(details.get("RepoDigests") or ())]
    if reference in names and f'"id":"{details["Id"]}"'.encode() in listing:
        answers[reference] = details
    return details
