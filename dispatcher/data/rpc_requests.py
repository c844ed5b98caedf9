"""The RPC requests that an attempt sends to the daemon, as models that validate them."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Base64Bytes, BaseModel, Field

from dispatcher.agent.rpc import (
    MAX_FILES_PER_CALL,
)

Bytes = Annotated[int, Field(ge=0, lt=2**62)]
Name = Annotated[str, Field(max_length=4096)]


def _clamp_mtime(time: float) -> float:
    return min(max(time, 0), 2**33)


class ReportedFile(BaseModel):
    """A file that a worker is about to upload, or whose upload it gives up."""

    output: Name | None
    """The path of the output that the file belongs to, or None for a checkpoint."""
    name: Name
    size: Bytes
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    mode: Annotated[int, Field(ge=0, lt=2**16)] | None = None
    mtime: Annotated[float, Field(allow_inf_nan=False), AfterValidator(_clamp_mtime)] | None = None


class RpcRequest(BaseModel):
    """One RPC request.

    Each kind, named by `about`, uses only some of the fields: see `agent/rpc.py`.
    """

    about: Literal[
        "image",
        "outputs",
        "input",
        "read",
        "snapshot",
        "pack",
        "stage",
        "discard",
        "write",
        "checkpoint",
        "secrets",
        "role",
        "login",
        "gang",
        "part",
    ]
    path: Name | None = None
    name: Name = ""
    version: Annotated[str, Field(max_length=3 * 8192)] = ""
    offset: Bytes = 0
    length: Bytes = 0
    files: Annotated[list[ReportedFile], Field(max_length=MAX_FILES_PER_CALL)] = []
    upload: Name = ""
    part: Annotated[int, Field(ge=1)] = 1
    data: Base64Bytes | None = None
    md5: Annotated[str, Field(pattern="^[A-Za-z0-9+/]{22}==$")] | None = None
    registry: Name = ""
    step: Literal[
        "wrote", "joined", "scanned", "copied", "uploaded", "quit", "succeeded", "left"
    ] = "quit"
    is_new: bool = False

    @property
    def stages_a_checkpoint(self) -> bool:
        """Whether this is a `stage` request for a checkpoint rather than for outputs."""
        return self.about == "stage" and len(self.files) == 1 and self.files[0].output is None
