"""Reads the config file, builds its drivers, and checks the keys that must go together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from dispatcher.config.access import Tls, UserSection, read_tokens, with_admins
from dispatcher.config.data import DataSettings
from dispatcher.config.hazards import hazards
from dispatcher.config.keys import Address, ConfigFile, PoolSection
from dispatcher.config.permissions import Permissions
from dispatcher.config.tes import TesSection
from dispatcher.documents.allowance import TooLarge, Unreadable
from dispatcher.documents.catalog import included, is_included, read_catalog
from dispatcher.documents.parse import MAX_BYTES, parse
from dispatcher.documents.validate import Invalid, mistake, suggest, validate
from dispatcher.model import fields
from dispatcher.model.rules import Accept, Build, PoolRules, Retention, Rules, Volume
from dispatcher.model.traffic import OUTSIDE
from dispatcher.model.units import format_size, quote
from dispatcher.model.users import ADMIN, Limits, Role
from dispatcher.statedir import default_state_dir
from drivers.contract import (
    BadConfiguration,
    Driver,
    HasCatalog,
    HasQuotaAccount,
    HasRegion,
    InstanceType,
    PoolContext,
)

_THIS_MACHINE_ONLY = {"local": PoolSection(driver="local", allow_processes=())}
_RESOLVED = (
    "options",
    "traffic_region",
    "instance_types",
    "catalog",
    "orphan_timeout",
    "volumes",
    "accept",
    "apps",
    "allow_processes",
)
"""The keys of a pool that are converted for its rules, and not copied as they are."""
_DRIVER_MEMBERS = (*Driver.__annotations__, "offers", "launch", "instances", "tag", "terminate")


class ConfigError(Exception):
    """The config is wrong. Each line of the message is a mistake, with its file, place and fix."""


@dataclass(frozen=True, slots=True)
class Config:
    """A loaded and checked config, with a driver built for each pool."""

    cluster: str
    listen: Address
    state_dir: Path
    rules: Rules
    drivers: Mapping[str, Driver]
    data: DataSettings
    tokens: Mapping[bytes, str] = field(default_factory=dict, repr=False)
    """The name of each token's user, by the token's digest."""
    token_files: Mapping[str, Path] = field(default_factory=dict)
    tls: Tls | None = None
    advertise: Address | None = None
    database: str | None = field(default=None, repr=False)
    tes: TesSection = field(default_factory=TesSection)
    path: Path | None = None
    """The file that the config was read from."""

    def permissions(self, user: str) -> Permissions:
        """Return what this user's jobs may use under this config."""
        return Permissions(self.data, self.rules, user)


def load_config(
    path: Path | None, *, state_dir: Path | None = None, catalogs: bool = True
) -> Config:
    """Read and check the config file, or raise `ConfigError`.

    With no file, or no `pools` in it, this machine is the only worker. `state_dir` overrides the
    file's. If `catalogs` is false, the catalog files are not read and need not exist.
    """
    with naming(path):
        return _Loader(path, state_dir, catalogs).config()


def store_location(path: Path) -> tuple[Path | None, str | None]:
    """Return the file's state directory and database URL, each None if the file does not name it.

    No driver is built, so this works even if the file's pools do not.
    """
    with naming(path):
        file = validate(ConfigFile, read_document(path))
    state_dir = (path.parent / file.state_dir).absolute() if file.state_dir else None
    return state_dir, file.database


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """Raise any error from reading or checking the file as a `ConfigError` that names the file."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (Unreadable, Invalid) as error:
        lines = str(error).splitlines()
        raise ConfigError("\n".join(f"{path}: {line}" for line in lines)) from None


def _read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TooLarge(f"the file is over the limit of {format_size(MAX_BYTES)}")
    return content


def read_document(path: Path, last_wins: bool = False) -> Any:
    """Return the one YAML or JSON document in the file. With `last_wins`, a key may repeat."""
    if not (data := _read_limited(path)).strip():
        # A failed copy leaves an empty file, which a reload would take as removing every pool.
        raise Invalid("the file is empty; for the defaults, write {} in it")
    documents = parse(data, last_wins=last_wins)
    if len(documents) > 1:
        raise Invalid("the file holds several documents; remove the --- between them")
    return documents[0] if documents else {}


class _DriverOnly(fields.Section, extra="allow"):
    """A pool's driver and options, which can be checked even if its other keys are wrong."""

    driver: Annotated[str, fields.Lowercase]
    options: dict[str, Any] = Field(default_factory=dict)


class _DriversOnly(fields.Section, extra="ignore"):
    pools: dict[str, _DriverOnly]


class _Loader:
    """Builds a `Config` from one file, collecting as many of its mistakes as it can."""

    def __init__(self, path: Path | None, state_dir: Path | None, catalogs: bool) -> None:
        self._path = path.absolute() if path else None
        self._catalogs = catalogs
        self._document = read_document(path) if path else {}
        self._base = path.parent.absolute() if path else Path.cwd()
        try:
            self._file = file = validate(ConfigFile, self._document, context=self._base)
        except Invalid as error:
            raise Invalid(*self._with_drivers_mistakes(error.mistakes)) from None
        named = self._base / file.state_dir if file.state_dir else None
        self._state_dir = (state_dir or named or default_state_dir()).absolute()
        self._cluster = file.cluster or "local"
        sections = {ADMIN: UserSection()} | file.users
        self._users = {name: each.user(name, file.storage.users) for name, each in sections.items()}

    def config(self) -> Config:
        """Build the pools and their drivers, or raise `Invalid` with all the mistakes found."""
        file = self._file
        pools: dict[str, PoolRules] = {}
        drivers: dict[str, Driver] = {}
        mistakes: list[str] = []
        keys = self._document if isinstance(self._document, dict) else ()
        if not file.pools and "pools" in map(fields.canonical_key, keys):
            raise self._mistake(["pools"], "is empty; add one, or remove it to use this machine")
        for name, pool in (file.pools or _THIS_MACHINE_ONLY).items():
            try:
                pools[name], drivers[name] = self._pool(name, pool)
            except Invalid as error:
                mistakes += error.mistakes
        unsafe = hazards(file, self._state_dir, pools, drivers)
        mistakes += [mistake(self._document, at, message) for at, message in unsafe]
        mistakes += self._unpriced_regions()
        tokens = self._tokens(mistakes)
        tls = self._tls(mistakes)
        if mistakes:
            raise Invalid(*dict.fromkeys(mistakes))
        rules = Rules(
            pools,
            Retention(**dict(file.retention)),
            **dict(file.scheduling),
            app_limits={name: Limits(**dict(app.limits)) for name, app in file.apps.items()},
            exploration={
                name: app.exploration
                for name, app in file.apps.items()
                if app.exploration is not None
            },
            right_sized_apps=frozenset(name for name, app in file.apps.items() if app.right_size),
            users=self._users,
            traffic=file.traffic.rules(file.storage.home),
        )
        return Config(
            cluster=self._cluster,
            listen=file.listen,
            state_dir=self._state_dir,
            rules=rules,
            drivers=drivers,
            data=file,
            tokens=tokens,
            token_files=file.token_files(),
            tls=tls,
            advertise=file.advertise,
            database=file.database,
            tes=file.tes,
            path=self._path,
        )

    def _unpriced_regions(self) -> list[str]:
        """Return a mistake for each region whose cloud has no prices, as when it is misspelt."""
        traffic = self._file.traffic
        regions: dict[tuple[str, ...], str | None] = {
            ("traffic", "region"): traffic.region,
            **{("traffic", "buckets", name): each for name, each in traffic.buckets.items()},
            **{
                ("pools", n, "traffic_region"): p.traffic_region
                for n, p in self._file.pools.items()
            },
        }
        priced, mistakes = traffic.rules(None).prices, []
        for path, region in regions.items():
            if region and (cloud := region.partition("/")[0]) not in priced:
                advice = f"add traffic.prices.{cloud}, or use one of {', '.join(priced)}"
                mistakes.append(mistake(self._document, path, f"{cloud} has no prices; {advice}"))
        return mistakes

    def _tokens(self, mistakes: list[str]) -> dict[bytes, str]:
        tokens: dict[bytes, str] = {}
        for name, path in self._file.token_files().items():
            try:
                for digest in read_tokens(path):
                    owner = tokens.setdefault(digest, name)
                    if owner != name:
                        raise Invalid(f"holds a token of {owner}; give each user their own")
            except OSError:
                pass  # `hazards` reports the private files that cannot be read.
            except Invalid as error:
                mistakes += self._mistake(["users", name, "token_file"], str(error)).mistakes
        return tokens

    def _tls(self, mistakes: list[str]) -> Tls | None:
        try:
            return Tls.read(self._file.tls) if self._file.tls else None
        except Invalid as error:
            mistakes += self._mistake(["tls"], str(error)).mistakes
            return None

    def _mistake(self, path: list[str], message: str) -> Invalid:
        return Invalid(mistake(self._document, path, message))

    def _pool(self, name: str, pool: PoolSection) -> tuple[PoolRules, Driver]:
        at = ["pools", name]
        named = {key: section.listing(key) for key, section in pool.instance_types.items()}
        from_catalog = {each.name: each for each in self._catalog(at, pool)}
        types = tuple((from_catalog | named).values())
        patterns = [each.name for each in types] or pool.include
        kind = self._driver_class(at, pool.driver)
        context = PoolContext(
            cluster=self._cluster,
            pool=name,
            directory=self._state_dir / "pools" / name,
            instance_types=tuple(named.values()) if kind.cloud else types,
            config_directory=self._base,
            has_type=lambda type_name: is_included(type_name, patterns),
        )
        conflicts = [
            mistake(self._document, path, message)
            for path, message in _conflicting_keys(self._file, at, pool, kind)
        ]
        try:
            driver = kind(self._options(at, pool.options, kind), context)
        except Invalid as error:
            raise Invalid(*error.mistakes, *conflicts) from None
        except BadConfiguration as error:
            raise Invalid(mistake(self._document, at, str(error)), *conflicts) from None
        if conflicts:
            raise Invalid(*conflicts)
        if not hasattr(driver, "location"):  # `__init__` may set it, so the class may lack it.
            raise self._lacking(at, ["location"])
        allow_processes: frozenset[str] = frozenset()
        if pool.allow_processes is not None:
            allow_processes = with_admins(pool.allow_processes, self._users)
        rules = PoolRules(
            name=name,
            instance_types=types,
            location=f"{pool.driver} {driver.location}",
            quota_account=_quota_account(pool, driver),
            region=_region(pool, driver, self._file.traffic.region),
            runs_gangs=getattr(driver, "runs_gangs", True),
            cloud=driver.cloud,
            capped=driver.cloud or "max_hourly_cost" in self._file.scheduling.model_fields_set,
            slow_start=driver.cloud,
            has_ordinary_users=any(user.role is Role.USER for user in self._users.values()),
            listing_delay=driver.listing_delay,
            orphan_timeout=pool.orphan_timeout.after(pool.boot_timeout),
            allow_processes=allow_processes,
            accept=Accept(**dict(pool.accept)),
            apps={app: Build(**dict(build)) for app, build in pool.apps.items()},
            volumes={
                name: Volume(**{**dict(each), "users": with_admins(each.users, self._users)})
                for name, each in pool.volumes.items()
            },
            **{key: value for key, value in pool if key not in _RESOLVED},
        )
        return rules, driver

    def _catalog(self, at: list[str], pool: PoolSection) -> list[InstanceType]:
        if not (pool.catalog and self._catalogs):
            return []
        try:
            types = read_catalog(_read_limited(self._base / pool.catalog))
        except (OSError, Unreadable, Invalid) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise self._mistake([*at, "catalog"], f"{pool.catalog}: {why}") from None
        for pattern in pool.include:
            if not included(types, [pattern]):
                problem = f"{quote(pattern)} matches no type in {pool.catalog}; try one like g5.*"
                raise self._mistake([*at, "include"], problem)
        return included(types, pool.include)

    def _with_drivers_mistakes(self, others: Sequence[str]) -> list[str]:
        """Return these mistakes and those in the drivers' options, so that one check shows both."""
        mistakes = list(others)
        with suppress(Invalid):
            for name, pool in validate(_DriversOnly, self._document).pools.items():
                at = ["pools", name]
                try:
                    kind = self._driver_class(at, pool.driver)
                    for key in _misplaced_options(pool, kind):
                        place = mistake(self._document, [*at, key], "")
                        advice = f"{place}: is the driver's own; move it under options"
                        mistakes = [advice if m.startswith(f"{place}: ") else m for m in mistakes]
                    if pool.options:  # Otherwise the mistake may be in the key `options` itself.
                        self._options(at, pool.options, kind)
                except Invalid as error:
                    mistakes += error.mistakes
        return mistakes

    def _options(self, at: list[str], options: dict[str, Any], kind: type[Driver]) -> Any:
        given = fields.tidy_keys(options, kind.Options.model_fields)
        return validate(kind.Options, given, root=self._document, at=[*at, "options"])

    def _driver_class(self, at: list[str], name: str) -> type[Driver]:
        installed = {each.name.lower(): each for each in entry_points(group="dispatcher.drivers")}
        if name not in installed:
            advice = suggest(name, sorted(installed))
            problem = f"no driver named {quote(name)} is installed; {advice}"
            raise self._mistake([*at, "driver"], problem)
        try:
            kind: type[Driver] = installed[name].load()
        except ImportError as error:
            problem = f"the driver does not load ({error}); reinstall its package"
            raise self._mistake([*at, "driver"], problem) from None
        except AttributeError as error:
            problem = f"the driver does not load ({error}); check its entry point"
            raise self._mistake([*at, "driver"], problem) from None
        # Otherwise a missing `terminate` would first show once there were instances to pay for.
        if lacking := [member for member in _DRIVER_MEMBERS if not hasattr(kind, member)]:
            raise self._lacking(at, lacking)
        return kind

    def _lacking(self, at: list[str], members: list[str]) -> Invalid:
        problem = f"the driver lacks {', '.join(members)}; see Driver in drivers/contract/driver.py"
        return self._mistake([*at, "driver"], problem)


def _quota_account(pool: PoolSection, driver: Driver) -> str:
    """Return a name that is equal for the cloud pools that count against the same quotas."""
    if not driver.cloud:
        return ""
    account = driver.quota_account if isinstance(driver, HasQuotaAccount) else driver.location
    return f"{pool.driver} {account}"


def _region(pool: PoolSection, driver: Driver, daemons_region: str) -> str:
    """Return where the pool's workers are."""
    if pool.traffic_region is not None:
        return pool.traffic_region
    if isinstance(driver, HasRegion):
        return driver.region
    return daemons_region if pool.driver == "local" else OUTSIDE


def _misplaced_options(pool: _DriverOnly, driver: type[Driver]) -> list[str]:
    """Return the pool's keys that belong under its `options`."""
    own = driver.Options.model_fields.keys() - PoolSection.model_fields.keys()
    return [key for key in pool.model_extra or () if fields.canonical_key(key) in own]


def _conflicting_keys(
    file: ConfigFile, at: list[str], pool: PoolSection, driver: type[Driver]
) -> Iterator[tuple[list[str], str]]:
    """Yield the pool's keys that are each valid but do not go together, with a message for each."""
    has_own_catalog = issubclass(driver, HasCatalog) and not pool.instance_types
    if pool.min_workers > pool.max_workers:
        yield [*at, "min_workers"], f"is above max_workers ({pool.max_workers}); lower it"
    if driver.cloud and not file.cluster:
        yield ["cluster"], "is required with a cloud pool, to tag its instances; add cluster: NAME"
    if driver.cloud and not (pool.instance_types or pool.catalog or has_own_catalog):
        yield [*at, "instance_types"], "is required; list each type with its cpus, memory and price"
    if pool.include and not (pool.catalog or has_own_catalog):
        yield [*at, "include"], "picks from a catalog, and this pool has none; remove it"
    if not driver.cloud and pool.boot_script:
        yield [*at, "boot_script"], f"the {pool.driver} driver runs no boot script; remove it"
    for key, instance_type in pool.instance_types.items():
        if driver.cloud and instance_type.price is None:
            yield [*at, "instance_types", key, "price"], "is required; add it, in dollars an hour"
        if not driver.cloud and instance_type.image:
            problem = f"the {pool.driver} driver boots no image; remove it"
            yield [*at, "instance_types", key, "image"], problem
