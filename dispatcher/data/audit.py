"""The audit log's entries for storage: who has read or written which URL, or was refused."""

from collections.abc import Sequence
from itertools import groupby, takewhile

import structlog

from dispatcher.config.permissions import Action
from dispatcher.model.data import OutputFile
from dispatcher.store.work import Work

log = structlog.get_logger()


def _without_query(url: str) -> str:
    """Drop an https URL's query, which in a presigned URL is a credential."""
    return url.partition("?")[0] if url.startswith("https:") else url


def used(work: Work, action: Action, url: str, files: int = 1) -> None:
    """Log that a job read or wrote this many files at a URL."""
    log.info(
        "audit", user=work.user, action=action, url=_without_query(url), files=files, job=work.job
    )


def used_outputs(work: Work, action: Action, files: Sequence[OutputFile]) -> None:
    """Log one entry for each output, with its one file or the directory that holds them all."""
    for _, group in groupby(sorted(files, key=lambda f: f.output), key=lambda f: f.output):
        urls = [file.url for file in group]
        used(work, action, _common_directory(urls) if len(urls) > 1 else urls[0], len(urls))


def _common_directory(urls: Sequence[str]) -> str:
    """Return the deepest directory that holds all the URLs, with its trailing slash."""
    levels = zip(*(url.split("/")[:-1] for url in urls), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return "".join(f"{names[0]}/" for names in shared)


def downloaded(user: str, job: str, url: str) -> None:
    """Log that a user downloaded one of a job's files."""
    log.info("audit", user=user, action="download", url=url, job=job)


def denied(user: str, why: str) -> None:
    """Log that a user was refused access, and why."""
    log.info("audit", user=user, action="denied", reason=why)
