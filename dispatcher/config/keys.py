"""The config's keys, each with its type and default."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationError

from dispatcher.config.access import LimitsSection, TlsSection, UserSection
from dispatcher.config.data import DataSettings, HostPath, RetentionPeriod, Users, is_loopback
from dispatcher.config.tes import TesSection
from dispatcher.config.traffic import Region
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.rules import DEFAULT_COST_CAP, OrphanTimeout, PoolRules, Retention, Rules
from dispatcher.model.steps import Command, Image
from dispatcher.model.units import quote
from drivers.contract import GpuListing, InstanceType

MAX_BOOT_SCRIPT = 8192
"""The most bytes in a `boot_script`.

EC2 takes 16 KB of user data, and the dispatcher's own part needs the rest.
"""

_BOOLEAN = TypeAdapter(bool)
_RULES = Rules({})
_POOL = PoolRules("")


class Address(NamedTuple):
    """A host and a TCP port, at which a daemon listens or is reached."""

    host: str
    port: int

    @property
    def loopback(self) -> bool:
        """Whether only this machine can reach the address."""
        return is_loopback(self.host)


def _address(value: object) -> Address:
    host, colon, port = str(value).strip().rpartition(":")
    if not colon or not port.isdecimal() or len(port) > 5 or int(port) > 65535 or "/" in host:
        raise ValueError(f"{quote(value)} is not an address; write one such as 127.0.0.1:9006")
    return Address(host.strip("[]") or "0.0.0.0", int(port))


def _idle_timeout(value: object) -> object:
    return None if str(value).strip().lower() == "auto" else value


def _allow_processes(value: object) -> object:
    """Turn `true` into no users besides the admins, `false` into None, and a name into a list."""
    with contextlib.suppress(ValidationError):
        return () if _BOOLEAN.validate_python(value) else None
    return [value] if isinstance(value, str) else value


def _database(value: object) -> str:
    """Return the URL as libpq takes it. No error quotes the URL, which may hold a password."""
    scheme, found, rest = str(value).strip().partition("://")
    if not found or scheme.lower().partition("+")[0] not in ("postgresql", "postgres"):
        raise ValueError("is not a URL such as postgresql://HOST/NAME; leave it out for SQLite")
    return f"postgresql://{rest}"


def _fits_user_data(script: str) -> str:
    if len(script.encode()) > MAX_BOOT_SCRIPT:
        raise ValueError(f"is over {MAX_BOOT_SCRIPT:,} bytes; have it download the rest")
    return script


def _share(text: str) -> float:
    """Parse a share from 0 to 1, written as a number or as a percentage."""
    number = text.strip()
    with contextlib.suppress(ValueError):
        share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
        if 0 <= share <= 1:
            return share
    raise ValueError(
        f"{quote(text)} is not a share from 0 to 1, or from 0% to 100%; "
        "write one such as 0.2 or 20%"
    )


_Address = Annotated[Address, PlainValidator(_address, json_schema_input_type=str)]
_Period = Annotated[fields.Duration, Field(gt=0)]
_Price = Annotated[fields.Number, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1), fields.scalar(_share), fields.or_as("string")]


class GpuSection(Section):
    """The GPUs that an instance type is listed with."""

    count: Annotated[fields.Whole, Field(ge=0, le=1024)] = 1
    """How many GPUs an instance has."""
    memory: fields.Size | None = None
    """The memory of each GPU."""
    model: fields.ShortText | None = None
    """The GPUs' model, such as `NVIDIA A10G`."""
    stack: fields.Stack = "cuda"
    """The GPUs' software stack: `cuda` for NVIDIA, and `rocm` for AMD."""
    cuda: fields.Version | None = None
    """The newest CUDA version that the image's driver supports."""
    driver_version: fields.Version | None = None
    """The version of the image's GPU driver."""
    capability: fields.Version | None = None
    """The compute capability of an NVIDIA GPU, such as `8.6`."""
    target: Annotated[fields.Name, fields.Lowercase] | None = None
    """The target of an AMD GPU, such as `gfx90a`."""


class InstanceTypeSection(Section):
    """The resources and hourly prices of one instance type."""

    cpus: Annotated[fields.Number, Field(gt=0, le=100_000)]
    """The type's CPUs as the cloud lists them, or how many to ask Slurm for."""
    memory: Annotated[fields.Size, Field(gt=0)]
    """The type's memory as the cloud lists it, or how much to ask Slurm for."""
    price: _Price | None = None
    """The price in dollars an hour. A cloud pool requires it, and elsewhere it is 0 by default."""
    spot_price: _Price | None = None
    """The spot price in dollars an hour, for when the cloud's current price is not available."""
    disk: fields.Size | None = None
    """The disk space that attempts may use. By default EC2 and Azure disks are sized for the work,
    and other workers' disks are measured."""
    arch: fields.Arch = "amd64"
    """The CPU architecture."""
    image: fields.ShortText | None = None
    """The cloud's machine image for this type, in place of the pool's."""
    gpu: GpuSection | None = None
    """The type's GPUs. A figure that is left out rules out no job, and the worker's measurement
    decides."""

    def listing(self, name: str) -> InstanceType:
        """Return the instance type as drivers take it. An empty `gpu` section means no GPUs."""
        gpu = None
        if self.gpu and self.gpu.count and self.gpu.model_fields_set:
            gpu = GpuListing(**dict(self.gpu))
        return InstanceType(**{**dict(self), "name": name, "price": self.price or 0, "gpu": gpu})


class OrphanTimeoutSection(Section):
    """How long a cloud worker that has lost its dispatcher waits before it powers itself off."""

    idle: _Period | None = None
    """The wait of a worker that holds no results. By default it is `15m`, or 1.5 times
    `boot_timeout` if that is more."""
    with_results: _Period = OrphanTimeout().with_results
    """The wait of a worker that holds results which the dispatcher has not collected."""

    def after(self, boot_timeout: float) -> OrphanTimeout:
        """Return the timeouts for a pool with this `boot_timeout`.

        The idle timer runs from the start of the boot, so by default it outlasts a slow boot.
        """
        idle = self.idle or max(OrphanTimeout().idle, 1.5 * boot_timeout)
        return OrphanTimeout(idle, self.with_results)


class VolumeSection(Section):
    """A directory on a pool's workers that jobs may mount, and the users who may."""

    path: Annotated[fields.Text, fields.matching(r"/[^\n]*", "an absolute path on the workers")]
    """The directory's absolute path on the workers."""
    read_only: bool = True
    """Whether jobs get the volume read-only."""
    version: fields.ShortText | None = None
    """A name for the volume's present content, which counts when jobs are compared for reuse.
    Change it when the content changes."""
    users: Users = ()
    """The users who may mount the volume, besides the admins. `"*"` stands for everyone."""


class AcceptSection(Section):
    """The work that a pool takes, by app, by user and by kind."""

    apps: Annotated[tuple[fields.ShortText, ...], fields.OneOrMore] = ()
    """Patterns such as `align*`, for the apps whose jobs the pool takes. By default it takes
    all."""
    users: Annotated[tuple[fields.ShortText, ...], fields.OneOrMore] = ()
    """Patterns for the users whose jobs the pool takes. By default it takes everyone's."""
    work: Annotated[Literal["any", "gpu", "cpu"], fields.Lowercase] = "any"
    """Whether the pool takes only jobs that use a GPU, only those that do not, or both."""
    beta: bool = False
    """Whether the pool also takes jobs that have `beta: true`."""


class BuildSection(Section):
    """A pool's own image or command for one app."""

    image: Image | None = None
    """The image that replaces the job's own in this pool."""
    command: Command = ()
    """The command that replaces the job's own in this pool."""


class AppSection(Section):
    """The settings for all jobs of one app."""

    limits: LimitsSection = LimitsSection()
    """The most that the app's jobs may use at once. By default there is no limit."""
    exploration: _Share | None = None
    """The share of the app's bill that trials of other hardware may cost, such as `0.2` or `20%`. 0
    turns trials off. By default it is 1% for models of CPU, 4% for models of GPU, and 100% for a
    job's variants."""
    right_size: bool = False
    """Whether the app's jobs are right-sized, unless they say otherwise."""


class PoolSection(Section):
    """One pool of workers: its driver, its size, its instance types and the work that it takes."""

    driver: Annotated[str, fields.Lowercase]
    """Where the workers come from: `local`, `static`, `ec2`, `azure`, `slurm`, or the name of a
    plug-in."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The driver's own settings."""
    min_workers: Annotated[fields.Whole, Field(ge=0, le=100_000)] = _POOL.min_workers
    """How many workers are kept even when idle. The cheapest type makes up the number, and a much
    dearer worker does not count towards it."""
    max_workers: Annotated[fields.Whole, Field(ge=0, le=100_000)] = _POOL.max_workers
    """The most workers that the pool may have. A worker counts from before its launch until it is
    confirmed gone."""
    engine: Annotated[Literal["auto", "docker", "podman", "apptainer"], fields.Lowercase] = "auto"
    """The container engine on the workers. `auto` takes the first that works."""
    allow_processes: Annotated[
        tuple[fields.Name, ...] | None,
        BeforeValidator(_allow_processes),
        fields.or_as("boolean", "string"),
    ] = None
    """Who may run jobs that have no image, and so no isolation. `true` allows the admins, and a
    list allows those users as well. By default nobody may."""
    boot_script: Annotated[str, fields.scalar(_fits_user_data)] | None = None
    """A script of up to 8,192 bytes that runs once, as root, on each new cloud worker. It runs
    under `sh -e` unless it starts with `#!`."""
    boot_timeout: _Period = _POOL.boot_timeout
    """How long a new worker may take to answer. Large EC2 types get 20 minutes more."""
    ready_timeout: fields.Duration = _POOL.ready_timeout
    """How long a worker may take, from its first answer, to have its GPU driver, its engine and its
    volumes."""
    orphan_timeout: OrphanTimeoutSection = OrphanTimeoutSection()
    """How long a cloud worker that has lost its dispatcher waits before it powers off, or a Slurm
    allocation before it ends. A worker keeps the values that it was launched with."""
    labels: fields.Labels = Field(default_factory=dict)
    """The pool's labels, which jobs ask for with `requires.labels`."""
    volumes: dict[fields.Name, VolumeSection] = Field(default_factory=dict)
    """The directories on the workers that jobs may mount, by name."""
    accept: AcceptSection = AcceptSection()
    """The work that the pool takes. By default it takes all but beta jobs."""
    apps: dict[fields.ShortText, BuildSection] = Field(default_factory=dict)
    """The pool's own builds of apps, by the app's name."""
    traffic_region: Region | None = None
    """The region of the workers, such as `aws/us-east-1`, for the price of moving data. By default
    the driver says, or else it is `none`."""
    shared_filesystem: bool = False
    """Whether the workers have `storage.file_roots` at the same paths, and their account may use
    them. Files then do not pass through the daemon."""
    cache_size: fields.Size | None = None
    """The most that each worker keeps of images and inputs. By default it is half of the disk that
    is free or cached."""
    gpu_idle_timeout: _Period | None = None
    """A job is stopped once its GPUs have done nothing for this long. A job can only shorten the
    time. By default no job is stopped for that."""
    instance_types: dict[fields.Name, InstanceTypeSection] = Field(default_factory=dict)
    """The pool's instance types, by name. They are added to those of `catalog`, and overrule those
    of the same name. A cloud pool with neither key fetches its types from the cloud."""
    catalog: HostPath | None = None
    """A CSV file of instance types and their prices."""
    include: Annotated[tuple[fields.ShortText, ...], fields.OneOrMore] = ()
    """Patterns such as `g5.*`, which pick types from the catalog, whether it is a file or fetched.
    By default all are used."""


class SchedulingSection(Section):
    """The scheduler's limits and timeouts, for all pools."""

    max_price_factor: Annotated[fields.Number, Field(ge=1)] = _RULES.max_price_factor
    """When the cheapest type cannot be launched, another may cost up to this multiple of its
    price."""
    max_hourly_cost: Annotated[_Price | None, fields.OrUnlimited] = DEFAULT_COST_CAP
    """The most dollars an hour that workers may cost together. A worker counts from before its
    launch until it is confirmed gone. The default counts only cloud pools, and a value that you set
    counts all pools."""
    idle_timeout: Annotated[fields.Duration | None, BeforeValidator(_idle_timeout)] = None
    """How long an empty worker is kept. The default, `auto`, lets the planner decide."""
    patience: fields.Duration = _RULES.patience
    """How much longer than a boot a job may wait, if that lowers the bill."""
    minimum_run: fields.Duration = _RULES.minimum_run
    """How long an attempt runs before the planner may stop it."""
    default_max_runtime: _Period | None = None
    """The `max_runtime` of jobs that set none. By default they have no limit."""
    unplaceable_timeout: fields.Duration = _RULES.unplaceable_timeout
    """How long a job waits once a measurement or a reload has made it impossible to run."""
    unreachable_timeout: _Period = _RULES.unreachable_timeout
    """How long a worker may be silent before it is given up. Time in which the fault may be the
    dispatcher's own does not count."""
    max_fault_retries: Annotated[fields.Whole, Field(ge=0, le=1000)] = _RULES.max_fault_retries
    """How often a job runs again after the infrastructure has failed it."""
    max_memory_growth: Annotated[fields.Number, Field(ge=1, le=1000)] = _RULES.max_memory_growth
    """A job that ran out of memory is retried with up to this multiple of the memory that it asked
    for."""
    max_failed_boots: Annotated[fields.Whole, Field(ge=1, le=1000)] = _RULES.max_failed_boots
    """How many boots of one type, family or image may fail in a row before its breaker opens, which
    pauses its launches. For a family, the failures of its worst type count as one, and for an
    image, those of its worst family do."""
    fair_share_half_life: _Period = _RULES.fair_share_half_life
    """The time after which a user's past use counts only half in fair share."""


class RetentionSection(Section):
    """How long jobs, logs and costs are kept, and how large logs may grow."""

    jobs: RetentionPeriod = Retention().jobs
    """How long finished jobs are kept."""
    logs: RetentionPeriod = Retention().logs
    """How long finished jobs' logs are kept."""
    costs: RetentionPeriod = Retention().costs
    """How far back cost and usage are reported. That is at least as long as jobs are kept."""
    log_size: Annotated[fields.Size, Field(ge=1024)] = Retention().log_size
    """The most that is kept of an attempt's stdout, and likewise of its stderr."""
    total_log_size: Annotated[fields.Size, Field(ge=2**20)] = Retention().total_log_size
    """The most that is kept of all logs together."""


class ConfigFile(DataSettings):
    """The dispatcher's config file."""

    cluster: fields.Name | None = None
    """The name with which the dispatcher tags its instances. A config with a cloud pool requires
    it."""
    listen: _Address = Field(
        Address("127.0.0.1", 9006), json_schema_extra={"default": "127.0.0.1:9006"}
    )
    """The `HOST:PORT` of the API, the dashboard and the metrics. Port 0 picks a free one."""
    advertise: _Address | None = None
    """The `HOST:PORT` at which the other daemons of a failover reach this one. By default it
    follows from `listen`."""
    tls: TlsSection | None = None
    """The files with which the daemon serves HTTPS. To listen beyond loopback, it needs either
    these or `allow_plaintext`."""
    allow_plaintext: bool = False
    """Whether the daemon may listen beyond loopback without TLS."""
    state_dir: HostPath | None = None
    """The directory of the daemon's store and its other files. A relative path starts at the
    config's folder. By default it is the one that systemd gives, or else
    `$XDG_STATE_HOME/dispatcher`."""
    database: Annotated[str, PlainValidator(_database, json_schema_input_type=str)] | None = Field(
        None, repr=False
    )
    """A `postgresql://` URL for the store, which failover needs. By default the store is SQLite, in
    `state_dir`."""
    users: dict[fields.Name, UserSection] = Field(default_factory=dict)
    """The users, by name."""
    scheduling: SchedulingSection = SchedulingSection()
    """The scheduler's limits and timeouts, for all pools."""
    retention: RetentionSection = RetentionSection()
    """How long jobs, logs and costs are kept, and how large logs may grow."""
    apps: dict[fields.ShortText, AppSection] = Field(default_factory=dict)
    """The settings for all jobs of an app, by the app's exact name."""
    pools: dict[fields.Name, PoolSection] = Field(default_factory=dict)
    """The pools of workers, by name. By default this machine is the only worker, and may run plain
    processes."""
    tes: TesSection = TesSection()
    """The settings for tasks that workflow engines submit through GA4GH TES."""

    def token_files(self) -> dict[str, Path]:
        """Return the token file of each user who has one."""
        return {name: user.token_file for name, user in self.users.items() if user.token_file}

    def private_files(self) -> Iterator[tuple[list[str], Path]]:
        yield from super().private_files()
        for name, path in self.token_files().items():
            yield ["users", name, "token_file"], path
        if self.tls:
            yield ["tls", "key_file"], self.tls.key_file

    def named_users(self) -> Iterator[tuple[list[str | int], tuple[str, ...]]]:
        """Yield each list of users' names in the config, after the keys that lead to it."""
        for name, pool in self.pools.items():
            yield ["pools", name, "allow_processes"], pool.allow_processes or ()
            for key, volume in pool.volumes.items():
                yield ["pools", name, "volumes", key, "users"], volume.users
        for index, rule in enumerate(self.tes.rules):
            yield ["tes", "rules", index, "match", "users"], rule.match.users
        for key in ("secrets", "aws_roles", "registries"):
            for name, each in getattr(self, key).items():
                yield [key, name, "users"], each.users
