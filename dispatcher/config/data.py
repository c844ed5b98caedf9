"""The config's keys for jobs' data: what jobs may name, and with which credentials."""

import ipaddress
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from dispatcher.config.traffic import TrafficSection
from dispatcher.model import fields
from dispatcher.model.fields import Section, ShortText
from dispatcher.model.units import quote
from dispatcher.model.urls import ImageName, Place, parse_url, registry_name
from dispatcher.model.users import DEFAULT_FILE_RETENTION, DEFAULT_QUOTA

LONGEST_SECRET = 64 * 1024
"""The most bytes that a secret, or any other private file of the config, may hold."""


def _expanded(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{quote(text)} names a user who has no home; write it in full") from None


def is_loopback(host: str) -> bool:
    """Return whether the host is `localhost` or a loopback address, without a DNS lookup."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path).absolute()


HostPath = Annotated[Path, fields.scalar(_expanded)]
"""A path on the daemon's machine, in which `~` is expanded."""

OurPath = Annotated[HostPath, AfterValidator(_beside_config)]
"""A `HostPath` that is made absolute, relative to the config file's directory."""

_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?"
_Registry = Annotated[
    ShortText,
    fields.matching(_HOST, "a registry; write its host alone, such as ghcr.io"),
    AfterValidator(registry_name),
]
_Mirror = Annotated[
    str,
    fields.scalar(lambda text: text.removeprefix("https://").rstrip("/")),
    fields.matching(rf"{_HOST}(/[a-z0-9._/-]+)?", "a mirror; write HOST, or HOST/PATH"),
]
_Patterns = Annotated[tuple[ShortText, ...], fields.OneOrMore]
_UserOrAll = Annotated[fields.Text, fields.matching(r"\*|[\w.-]{1,63}", 'a user\'s name, or "*"')]
Users = Annotated[tuple[_UserOrAll, ...], fields.OneOrMore]
"""The users who may use something, besides the admins. `*` stands for every user."""


def granted_place(text: str, user: str) -> Place:
    """Return the place that a grant gives to this user, or raise `ValueError` if it is malformed.

    `{user}` stands for the user's name. As in `storage.buckets`, a bucket's name may be a pattern.
    """
    url = text.strip().replace("{user}", user)
    if re.search(r"\{[^{}/]*\}|\$(USER|HOME)\b", url):
        raise ValueError(f"{quote(text)} has a placeholder that is not known; write {{user}}")
    if "*" in re.sub(r"(?i)^s3://[^/]*", "", url):
        fix = "remove it, since a grant covers everything below its path"
        raise ValueError(f"{quote(text)} has a * in its path; {fix}")
    if url.lower().startswith("s3://") and ".." not in url.split("/"):
        bucket, _, prefix = url.partition("://")[2].partition("/")
        if bucket:
            return Place("s3", bucket, prefix)
    if (place := parse_url(url)).scheme == "kept":
        raise ValueError(f"{quote(text)} cannot be granted; kept files are their user's alone")
    if place.scheme == "https":
        raise ValueError(f"{quote(text)} needs no grant; storage.hosts says which hosts are read")
    return place


def _grant(text: str) -> str:
    granted_place(text, "user")
    return text


_Grants = Annotated[tuple[Annotated[str, fields.scalar(_grant)], ...], fields.OneOrMore]


def _with_a_clear_unit(text: str) -> str:
    """Refuse a period with no unit or with `m`, since a deletion cannot be undone."""
    if found := re.fullmatch(r"([\d.]+) *(m?)", text.strip().lower()):
        problem = "could be minutes or months" if found[2] else "has no unit"
        raise ValueError(f"{quote(text)} {problem}; write it in days, such as 90d, or in h or s")
    return text


RetentionPeriod = Annotated[fields.Duration, Field(gt=0), fields.scalar(_with_a_clear_unit)]


def _home(text: str, info: ValidationInfo) -> str:
    if "://" not in text:
        text = str(_beside_config(_expanded(text), info))
    place = parse_url(text)
    if place.scheme not in ("s3", "file"):
        raise ValueError(
            f"{quote(text)} cannot hold files; write s3://BUCKET/PREFIX/ or a directory"
        )
    if place.scheme == "s3" and not place.path:
        raise ValueError(f"{quote(text)} is a whole bucket; add a prefix, such as /dispatcher/")
    return str(place.as_directory())


class GrantsSection(Section):
    """The files and directories that a user's jobs may use, and what the dispatcher keeps.

    A grant to write includes reading.
    """

    read: _Grants = ()
    """The URLs below which jobs may read. `{user}` stands for the user's name."""
    write: _Grants = ()
    """The URLs below which jobs may write, and also read. `{user}` stands for the user's name."""
    quota: Annotated[fields.Size | None, fields.OrUnlimited] = DEFAULT_QUOTA
    """The most that the dispatcher keeps of a user's uploads, outputs and checkpoints."""
    retention: RetentionPeriod = DEFAULT_FILE_RETENTION
    """How long the dispatcher keeps those files after their last use."""


class AwsAccess(Section):
    """How to reach an AWS service. A key that is left out is found as the AWS CLI finds it."""

    region: ShortText | None = None
    """The AWS region. By default it is found as the AWS CLI finds it."""
    profile: ShortText | None = None
    """The AWS profile whose credentials are used. By default they are found as the AWS CLI finds
    them."""
    endpoint_url: Annotated[ShortText, fields.matching(r"https?://\S+", "a URL")] | None = None
    """The URL of a compatible service, in place of AWS's own."""


class StorageSection(Section):
    """The directories, buckets and hosts that any job's inputs and outputs must be within."""

    file_roots: Annotated[tuple[OurPath, ...], fields.OneOrMore] = ()
    """The only directories that `file://` URLs may name. They may hold neither the state directory
    nor a secret."""
    buckets: _Patterns = ("*",)
    """The buckets that jobs may name, as patterns such as `lab-*`. Each may have a prefix, as in
    `shared/genomics`. By default any bucket is allowed."""
    requester_pays: _Patterns = ()
    """The Requester Pays buckets whose charges the dispatcher's AWS account accepts, as patterns
    like those of `buckets`."""
    hosts: _Patterns = ("*",)
    """The hosts that `https://` inputs and their redirects may name, as patterns such as
    `*.example.org`. The default, `*`, allows any host with a public address, and for admins private
    addresses too."""
    users: GrantsSection = GrantsSection()
    """The grants, the quota and the retention that every user has."""
    s3: AwsAccess = AwsAccess()
    """How the daemon reaches S3. The workers must be able to reach its `endpoint_url` too."""
    home: Annotated[str, fields.scalar(str.strip), AfterValidator(_home)] | None = None
    """The directory or S3 prefix in which uploads and kept files lie. By default they are in the
    state directory, or in the database."""

    @property
    def host_patterns(self) -> list[str]:
        """The patterns of `hosts`, in lower case."""
        return [host.lower() for host in self.hosts]

    def pays_for(self, place: Place) -> bool:
        """Return whether the dispatcher accepts Requester Pays charges for this place in S3."""
        return any(_covers(bucket, place) for bucket in self.requester_pays)

    def refusal(self, place: Place) -> str | None:
        """Return why no job may name the place, or None if it is allowed.

        A file's symbolic links are not checked here, but when the file is used.
        """
        if self.home and str(place.as_directory()).startswith(self.home):
            return f"{place} is within storage.home, which only the dispatcher itself may use"
        match place.scheme:
            case "kept":
                return None
            case "file":
                key = "file_roots"
                allowed = [str(root) for root in self.file_roots]
                is_allowed = any(map(Path(place.path).is_relative_to, self.file_roots))
            case "https":
                key = "hosts"
                allowed = self.host_patterns
                is_allowed = any(fnmatchcase(place.host, host) for host in allowed)
            case "s3":
                key = "buckets"
                allowed = list(self.buckets)
                is_allowed = any(_covers(bucket, place) for bucket in allowed)
        if is_allowed:
            return None
        return (
            f"{place} is not within storage.{key} ({', '.join(allowed) or 'the config has none'})"
        )


def _covers(allowed: str, place: Place) -> bool:
    """Return whether a place in S3 is within `allowed`, a bucket pattern and optional prefix."""
    bucket, _, prefix = allowed.removeprefix("s3://").rstrip("/").partition("/")
    is_below_prefix = not prefix or f"{place.path}/".startswith(f"{prefix}/")
    return is_below_prefix and fnmatchcase(place.host, bucket)


class RegistrySection(AwsAccess):
    """The login, mirrors and users of one image registry."""

    auth: Annotated[Literal["ecr"], fields.Lowercase] | None = None
    """With `ecr`, the daemon logs in to Amazon ECR and renews its tokens, so no password is needed.
    `region`, `profile` and `endpoint_url` go only with this."""
    username: ShortText | None = None
    """The user name with which images are pulled."""
    password_file: OurPath | None = None
    """A file that holds the password of `username`."""
    mirrors: Annotated[tuple[_Mirror, ...], fields.OneOrMore] = ()
    """The registries to try first, each as `HOST` or `HOST/PATH`."""
    insecure: bool = False
    """Whether the registry may be reached over plain HTTP, as one on loopback always may. Docker
    needs that in its own config too."""
    users: Users = ()
    """The users who may use the login, besides the admins. `"*"` stands for everyone."""

    @model_validator(mode="after")
    def _logs_in_one_way(self) -> Self:
        if bool(self.username) != bool(self.password_file) or (self.auth and self.username):
            raise ValueError("give either auth: ecr, or both username and password_file")
        if not self.auth and (self.region or self.profile or self.endpoint_url):
            raise ValueError("region, profile and endpoint_url go only with auth: ecr")
        return self


class SecretSection(Section):
    """A file whose content jobs may ask for as a secret, and the users who may."""

    file: OurPath
    """The file that holds the secret's value."""
    users: Users = ()
    """The users whose jobs may have the secret, besides the admins. `"*"` stands for everyone."""


class RoleSection(AwsAccess):
    """An IAM role for which jobs may be given temporary credentials, and the users who may ask."""

    arn: Annotated[
        fields.Text, fields.matching(r"arn:[\w-]+:iam::\d{12}:role/\S+", "the ARN of an IAM role")
    ]
    """The ARN of the IAM role."""
    users: Users = ()
    """The users whose jobs may have the role, besides the admins. `"*"` stands for everyone."""
    duration: Annotated[fields.Duration, Field(ge=3600, le=43_200)] = 3600
    """The lifetime of a job's credentials. It is at least an hour, since SDKs treat credentials
    with under 15 minutes left as expired."""


class ReuseSection(Section):
    """Whether a job may reuse the result of another user's identical job."""

    across_users: bool = False
    """Whether a job may reuse the result of another user's identical job."""


class DataSettings(Section):
    """The config's top-level keys for storage, registries, secrets, roles, reuse and traffic."""

    storage: StorageSection = StorageSection()
    """The directories, buckets and hosts that jobs' inputs and outputs may name."""
    registries: dict[_Registry, RegistrySection] = Field(default_factory=dict)
    """The logins and mirrors of image registries, by host. Docker Hub is `docker.io`."""
    secrets: dict[fields.Name, SecretSection] = Field(default_factory=dict)
    """The secrets that jobs may ask for, by name."""
    aws_roles: dict[fields.Name, RoleSection] = Field(default_factory=dict)
    """The IAM roles whose temporary credentials jobs may ask for, by name."""
    reuse: ReuseSection = ReuseSection()
    """The settings for reusing the results of identical jobs."""
    traffic: TrafficSection = TrafficSection()
    """Where the daemon and the buckets are, and the prices of moving data."""

    def sources(self, image: ImageName) -> list[ImageName]:
        """Return the names by which to try pulling the image: at each mirror, then its own."""
        registry = self.registries.get(image.registry)
        mirrors = registry.mirrors if registry else ()
        return [*map(image.at, mirrors), image]

    def has_login(self, host: str) -> bool:
        """Return whether the config has credentials for this registry."""
        registry = self.registries.get(host)
        return bool(registry and (registry.auth or registry.username))

    def insecure(self, host: str) -> bool:
        """Return whether the registry may be reached over plain HTTP.

        As in Docker, a registry on loopback always may be.
        """
        loopback = is_loopback(host.partition(":")[0])
        return loopback or (host in self.registries and self.registries[host].insecure)

    def private_files(self) -> Iterator[tuple[list[str], Path]]:
        """Yield each file that jobs must not be able to reach, after the keys that lead to it."""
        for name, secret in self.secrets.items():
            yield ["secrets", name, "file"], secret.file
        for host, registry in self.registries.items():
            if registry.password_file:
                yield ["registries", host, "password_file"], registry.password_file
