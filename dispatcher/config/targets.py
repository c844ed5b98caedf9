"""Checks the URLs of `users.NAME.notify`. No error quotes one, since it may hold a password."""

import logging
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator, Field

from dispatcher.model import fields
from dispatcher.model.notifications import MAIL, Target

MOST_TARGETS = 16
LONGEST_URL = 8192

_FORMS = (
    "write one such as mailtos://USER:PASSWORD@HOST?from=ADDRESS&to=ADDRESS, "
    "https://hooks.slack.com/services/A/B/C, or jsons://HOST/PATH for a webhook; "
    "in a password, write characters such as @, / and # as %40, %2F and %23"
)


@lru_cache(4096)
def target_of(url: str) -> Target:
    """Return the target that the URL names, or raise `ValueError`. Nothing is sent."""
    if len(url) > LONGEST_URL:
        raise ValueError(f"is longer than {LONGEST_URL:,} characters; shorten it")
    if len(url.split()) > 1:
        raise ValueError("holds a space; write it as %20, and list several URLs as [URL, URL]")
    try:
        import apprise  # It is an extra, and slow to import.
    except ImportError:
        fix = "in the dispatcher's source folder run: pip install '.[notify]'"
        raise ValueError(f"needs Apprise, which is the extra `notify`; {fix}") from None
    logging.getLogger("apprise").disabled = True  # Its messages quote parts of the URL.
    try:
        service = apprise.Apprise.instantiate(url.strip())
    except Exception:  # Each service has a parser of its own, which may raise anything.
        service = None
    if service is None:
        raise ValueError(f"is not a URL that Apprise can send to; {_FORMS}")
    if service.service_name == MAIL and not getattr(service, "targets", None):
        raise ValueError("has no valid recipient; add one, as in ?to=ann@lab.example")
    return Target(str(service.service_name), url.strip())


def _checked(url: str) -> str:
    target_of(url)
    return url


TargetUrls = Annotated[
    tuple[Annotated[fields.Text, AfterValidator(_checked)], ...],
    fields.OneOrMore,
    Field(max_length=MOST_TARGETS),
]
