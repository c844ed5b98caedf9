"""Decides which outputs an attempt's outcome calls for, uploads them, and amends the result.

A problem with one file or one output never keeps the others from being uploaded.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..base import rpc_client
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure, TransferFailed, describe_error, printable, reported_as
from ..base.safe_files import SafePath
from ..engine.engines import SetupFailed
from ..protocol import Result
from ..rpc import MAX_FILES
from ..spec import Output
from . import uploads
from .http_client import HttpClient
from .layout import split_pattern
from .old_files import OldFiles
from .output_search import TOO_MANY_FILES, find_output
from .uploads import Uploader, UploadFile
from .view import JobView

_MAX_LISTED_PROBLEMS = 5


def check_destinations(task: CancellableTask) -> None:
    """Check before the job runs that its outputs can be stored, so that no work is wasted."""
    with reported_as(TransferFailed, "Its outputs' destinations could not be checked"):
        directories = rpc_client.call_with_retries(task, "outputs")
    for directory in directories:
        if not os.access(directory, os.W_OK | os.X_OK):
            raise SetupFailed(f"The worker cannot write its outputs in {directory}.")


def outputs_to_upload(outputs: list[Output], result: Result, is_attended: bool) -> list[Output]:
    """Return every output after a success or a person's work, and `always` ones after a failure."""
    outcome = result["outcome"]
    is_idle = outcome in ("idle", "gpu_idle")
    if outcome == "succeeded" or (is_idle and is_attended):
        return outputs
    if is_idle or outcome in ("failed", "out_of_memory", "out_of_disk", "timed_out"):
        return [output for output in outputs if output["always"]]
    return []


def digest(upload_files: Iterable[UploadFile]) -> str:
    """Return one SHA-256 over the files' outputs, names and hashes. Directories are ignored."""
    found = (upload_file.metadata for upload_file in upload_files if not upload_file.is_directory)
    files = sorted((each["output"], each["name"], each["sha256"]) for each in found)
    return hashlib.sha256(json.dumps(files, separators=(",", ":")).encode()).hexdigest()


NO_FILES = digest([])


def with_failure(result: Result, message: str) -> Result:
    """Add `message` to a result, and turn a success into a failure. Other outcomes are kept."""
    outcome = "failed" if result["outcome"] == "succeeded" else result["outcome"]
    return {**_with_remark(result, message), "outcome": outcome}


def _with_remark(result: Result, message: str) -> Result:
    earlier = result["message"]
    if not earlier and result["exit_code"]:
        earlier = f"It exited with code {result['exit_code']}."
    return {**result, "message": f"{earlier or ''} {message}".strip()}


def _summarise(sentences: Sequence[str]) -> str:
    more = len(sentences) - _MAX_LISTED_PROBLEMS
    rest = [f"Similar problems affect {more:,} more."] if more > 0 else []
    return printable(" ".join([*sentences[:_MAX_LISTED_PROBLEMS], *rest]))


class OutputUpload:
    """Finds and uploads one attempt's outputs."""

    def __init__(
        self,
        task: CancellableTask,
        view: JobView,
        preexisting: Mapping[str, OldFiles],
        remedies: Iterable[Callable[[], object]],
        add_remark: Callable[[str], object],
    ) -> None:
        """Each of the `remedies` is tried once, in order, if the agent may not read a file."""
        self._task = task
        self._view = view
        self._preexisting = preexisting
        self._remedies = list(remedies)
        self._add_remark = add_remark
        self._files_left = MAX_FILES
        self._skipped: list[str] = []
        self._errors: list[str] = []

    def upload(self, outputs: list[Output], result: Result, retry_seconds: float) -> Result:
        """Upload `outputs`, and return `result` with any errors, the digest and the file count."""
        upload_files: list[UploadFile] = []
        whole = True
        for output in outputs:
            errors_before = len(self._errors)
            found = self._collect(output)
            if output["always"] and len(self._errors) > errors_before:
                whole = False
            required = result["outcome"] == "succeeded" and not output["optional"]
            if found is None and required:
                self._errors.append(_missing_message(output))
            elif found is not None and required and self._is_untouched(output, found):
                self._errors.append(
                    f"The output {output['path']} holds only what was there before the job began; "
                    "write it, or mark it optional."
                )
            elif found:
                upload_files += found
        with contextlib.closing(HttpClient(self._task)) as http_client:
            sent, failures = Uploader(self._task, http_client, retry_seconds).send(upload_files)
        if self._errors or failures:
            result = with_failure(result, _summarise([*self._errors, *failures]))
        if self._skipped:
            remark = _summarise(self._skipped)
            self._add_remark(remark)
            result = _with_remark(result, remark)
        if failures:
            result = {**result, "transfer_failed": True}
        elif whole:
            result = {**result, "digest": digest(sent)}
        return {**result, "uploaded": len(sent)} if sent else result

    def _is_untouched(self, output: Output, upload_files: list[UploadFile]) -> bool:
        stamps = {
            each.metadata["name"]: each.stamp for each in upload_files if not each.is_directory
        }
        before = self._preexisting.get(output["path"])
        return before is not None and before.is_all_of(stamps)

    def _collect(self, output: Output) -> list[UploadFile] | None:
        """Return an output's files, or None if the output is missing."""
        while True:
            try:
                return self._find_and_describe(output)
            except (Failure, OSError) as error:
                if not (isinstance(error, PermissionError) and self._remedies):
                    self._add_error(output["path"], error)
                    return []
                remedy = self._remedies.pop(0)
                remedy()

    def _find_and_describe(self, output: Output) -> list[UploadFile] | None:
        found = find_output(self._view, output, self._task.check, lenient=not self._remedies)
        if before := self._preexisting.get(output["path"]):
            found.entries = before.without_unchanged(found.entries, self._task.check)
        if len(found.entries) > self._files_left:
            raise Failure(TOO_MANY_FILES)
        path = output["path"]
        start, _ = split_pattern(output)
        upload_files: dict[str, UploadFile] = {}
        errors = dict(found.errors)

        def describe_file(item: tuple[str, SafePath]) -> None:
            name, safe_path = item
            whole = posixpath.normpath(posixpath.join(start, name))
            try:
                upload_files[name] = uploads.describe_file(
                    self._task, f"The output {whole}", safe_path, path, name
                )
            except (Failure, OSError) as error:
                if isinstance(error, PermissionError) and self._remedies:
                    raise
                errors[whole] = describe_error(error)

        self._task.run_concurrently(found.entries.items(), describe_file)
        self._files_left -= len(found.entries)
        has_no_file = all(upload_file.is_directory for upload_file in upload_files.values())
        if found.skipped and has_no_file and not output["optional"]:
            errors.update(found.skipped)  # A required output has nothing else to upload.
            found.skipped.clear()
        for name, why in sorted(errors.items()):
            self._add_error(name, Failure(why))
        self._skipped += [f"{name} is not published: {why}." for name, why in found.skipped.items()]
        return [upload_files[name] for name in sorted(upload_files)] if found.is_present else None

    def _add_error(self, path: str, error: Exception) -> None:
        self._errors.append(f"The output {path} cannot be uploaded: {describe_error(error)}.")


def _missing_message(output: Output) -> str:
    path = output["path"]
    _, wildcards = split_pattern(output)
    problem = "matches nothing" if wildcards else "is missing"
    advice = "write it, or mark it optional"
    if wildcards and "{" in path:
        advice = "braces are not expanded, so give each pattern an output of its own"
    elif wildcards and "[" in path:
        advice = "if its brackets are part of a name, write [ as [[], or give it syntax: plain"
    return f"The output {path} {problem}; {advice}."
