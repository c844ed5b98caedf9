"""The config file: its keys, its checks, and the drivers that it names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from dispatcher.documents.parse import MAX_BYTES, Unreadable, parse
from dispatcher.documents.validate import Invalid, mistake, suggest, validate
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.units import quote
from dispatcher.statedir import default_state_dir
from drivers.contract import Driver, GpuListing, InstanceType, PoolContext

AUTO_IDLE_TIMEOUT = 60.0
"""About one boot: waiting longer than that costs more than booting again."""

MAX_BOOT_SCRIPT = 8192
"""EC2 takes 16 KB of user data, and the dispatcher's own part needs the rest."""

_THIS_MACHINE_ONLY = {"pools": {"local": {"driver": "local", "allow_processes": True}}}


class ConfigError(Exception):
    """One line per mistake, each naming the file, the place and the fix."""


class Address(NamedTuple):
    host: str
    port: int


def _address(value: object) -> Address:
    host, colon, port = str(value).strip().rpartition(":")
    if not colon or not port.isdecimal() or len(port) > 5 or int(port) > 65535 or "/" in host:
        raise ValueError(f"{quote(value)} is not an address; write one such as 127.0.0.1:9006")
    return Address(host.strip("[]") or "0.0.0.0", int(port))


def _idle_timeout(value: object) -> object:
    return AUTO_IDLE_TIMEOUT if str(value).strip().lower() == "auto" else value


def _fits_user_data(script: str) -> str:
    if len(script.encode()) > MAX_BOOT_SCRIPT:
        raise ValueError(f"is over {MAX_BOOT_SCRIPT:,} bytes; have it download the rest")
    return script


class GpuSection(Section):
    count: Annotated[fields.Whole, Field(ge=0, le=1024)] = 1
    memory: fields.Size | None = None
    model: fields.ShortText | None = None
    stack: fields.Stack = "cuda"
    cuda: fields.Version | None = None
    driver_version: fields.Version | None = None
    capability: fields.Version | None = None


class InstanceTypeSection(Section):
    cpus: Annotated[fields.Number, Field(gt=0, le=100_000)]
    memory: Annotated[fields.Size, Field(gt=0)]
    price: Annotated[fields.Number, Field(ge=0)] | None = None
    disk: fields.Size | None = None
    arch: fields.Arch = "amd64"
    image: fields.ShortText | None = None
    gpu: GpuSection | None = None

    def listing(self, name: str) -> InstanceType:
        gpu = None
        if self.gpu and self.gpu.count and self.gpu.model_fields_set:
            gpu = GpuListing(**{key: value for key, value in self.gpu if key != "stack"})
        return InstanceType(**{**dict(self), "name": name, "price": self.price or 0, "gpu": gpu})


class PoolSection(Section):
    driver: Annotated[str, fields.Lowercase]
    options: dict[str, Any] = Field(default_factory=dict)
    min_workers: Annotated[fields.Whole, Field(ge=0, le=100_000)] = 0
    max_workers: Annotated[fields.Whole, Field(ge=0, le=100_000)] = 64
    engine: Annotated[Literal["auto", "docker", "podman"], fields.Lowercase] = "auto"
    allow_processes: bool = False
    boot_script: Annotated[str, fields.scalar(_fits_user_data)] | None = None
    boot_timeout: Annotated[fields.Duration, Field(gt=0)] = 600
    labels: fields.Labels = Field(default_factory=dict)
    instance_types: dict[fields.Name, InstanceTypeSection] = Field(default_factory=dict)


class SchedulingSection(Section):
    max_price_factor: Annotated[fields.Number, Field(ge=1)] = 1.5
    idle_timeout: Annotated[fields.Duration, BeforeValidator(_idle_timeout)] = AUTO_IDLE_TIMEOUT
    default_max_runtime: Annotated[fields.Duration, Field(gt=0)] | None = None
    unplaceable_timeout: fields.Duration = 3600


class ConfigFile(Section):
    cluster: fields.Name | None = None
    listen: Annotated[Address, PlainValidator(_address)] = Address("127.0.0.1", 9006)
    state_dir: fields.Text | None = None
    scheduling: SchedulingSection = SchedulingSection()
    pools: dict[fields.Name, PoolSection] = Field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Config:
    cluster: str
    listen: Address
    state_dir: Path
    rules: Rules
    drivers: Mapping[str, Driver]


def load_config(path: Path | None, *, state_dir: Path | None = None) -> Config:
    """With no file, or no pools in it, this machine is the only worker."""
    try:
        document = _read(path) if path else {}
        file = validate(ConfigFile, document)
        if state_dir is None and path and file.state_dir:
            state_dir = path.parent / Path(file.state_dir).expanduser()
        return _resolve(file, document, (state_dir or default_state_dir()).absolute())
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (Unreadable, Invalid) as error:
        lines = str(error).splitlines()
        raise ConfigError("\n".join(f"{path}: {line}" for line in lines)) from None


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        documents = parse(file.read(MAX_BYTES + 1))
    if len(documents) > 1:
        raise Invalid("the file holds several documents; remove the --- between them")
    return documents[0] if documents else {}


def _resolve(file: ConfigFile, document: Any, state_dir: Path) -> Config:
    cluster = file.cluster or "local"
    pools, drivers = {}, {}
    mistakes: list[str] = []
    for name, pool in (file.pools or validate(ConfigFile, _THIS_MACHINE_ONLY).pools).items():
        types = tuple(section.listing(key) for key, section in pool.instance_types.items())
        context = PoolContext(
            cluster=cluster, pool=name, directory=state_dir / "pools" / name, instance_types=types
        )
        try:
            driver = drivers[name] = _make_driver(pool, context, document)
        except Invalid as error:
            mistakes += error.mistakes
            continue
        mistakes += [
            mistake(document, path, message) for path, message in _misuses(file, name, driver)
        ]
        pools[name] = PoolRules(
            name=name,
            instance_types=types,
            location=f"{pool.driver} {driver.location}",
            listing_delay=driver.listing_delay,
            **{k: v for k, v in pool if k not in ("options", "instance_types")},
        )
    if mistakes:
        raise Invalid(*dict.fromkeys(mistakes))
    return Config(cluster, file.listen, state_dir, Rules(pools, **dict(file.scheduling)), drivers)


def _make_driver(pool: PoolSection, context: PoolContext, document: Any) -> Driver:
    installed = entry_points(group="dispatcher.drivers")
    at = ("pools", context.pool)
    if pool.driver not in installed.names:
        advice = suggest(pool.driver, sorted(installed.names))
        problem = f"no driver named {quote(pool.driver)} is installed; {advice}"
        raise Invalid(mistake(document, (*at, "driver"), problem))
    try:
        driver: type[Driver] = installed[pool.driver].load()
    except ImportError as error:
        problem = f"the driver does not load ({error}); reinstall its package"
        raise Invalid(mistake(document, (*at, "driver"), problem)) from None
    options = fields.tidy_keys(pool.options, driver.Options.model_fields)
    return driver(validate(driver.Options, options, root=document, at=(*at, "options")), context)


def _misuses(file: ConfigFile, name: str, driver: Driver) -> Iterator[tuple[list[str], str]]:
    """Keys that are each valid, but do not go together."""
    pool, at = file.pools.get(name), ["pools", name]
    if pool is None:
        return
    if pool.min_workers > pool.max_workers:
        yield [*at, "min_workers"], f"is above max_workers ({pool.max_workers}); lower it"
    if driver.cloud and not file.cluster:
        yield ["cluster"], "is required with a cloud pool, to tag its instances; add cluster: NAME"
    if driver.cloud and not pool.instance_types:
        yield [*at, "instance_types"], "is required; list each type with its cpus, memory and price"
    if not driver.cloud and pool.boot_script:
        yield [*at, "boot_script"], f"the {pool.driver} driver runs no boot script; remove it"
    for key, instance_type in pool.instance_types.items():
        if driver.cloud and instance_type.price is None:
            yield [*at, "instance_types", key, "price"], "is required; add it, in dollars an hour"
        if not driver.cloud and instance_type.image:
            problem = f"the {pool.driver} driver boots no image; remove it"
            yield [*at, "instance_types", key, "image"], problem
