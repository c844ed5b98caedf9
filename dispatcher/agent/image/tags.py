"""Turns an attempt spec's tags into digests, so that all the jobs of a submission run one image."""

from __future__ import annotations

from ..base import rpc_client
from ..base.cancellable_task import CancellableTask
from ..base.failures import reported_as
from ..data.cache import Cache
from ..engine.engines import SetupFailed
from ..rpc import ResolvedTag
from ..spec import AttemptSpec
from .pull import ImagePull


def resolve(task: CancellableTask, spec: AttemptSpec, cache: Cache) -> None:
    """Replace the sources of each image named by a tag with those that the dispatcher settles on.

    If the dispatcher cannot look the tag up, this worker pulls it and reports the digest.
    """
    for name, image in spec.get("images", {}).items():
        if not image.get("floating"):
            continue
        with reported_as(SetupFailed, f"The tag of {name} could not be looked up"):
            tag: ResolvedTag = rpc_client.call_with_retries(task, "image", name=name)
            # This worker may have a route or a login that the dispatcher lacks.
            if not tag["settled"]:
                digest = ImagePull(task, spec, cache, name).refresh(tag["age"])
                if digest:
                    tag = rpc_client.call_with_retries(task, "image", name=name, version=digest)
        image["sources"] = tag["sources"]
