"""The replies about apps and users, and what they have spent and used."""

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from dispatcher.model.money import Period
from dispatcher.model.users import Role
from dispatcher.model.waste import Resource
from dispatcher.web.replies.common import Day, Dollars, Seconds, Time


class Amounts(TypedDict):
    """Numbers of containers, CPUs and GPUs. In a limit, null means unlimited."""

    containers: int | None
    cpus: float | None
    gpus: float | None


class AppOnHardware(TypedDict):
    """One variant's results on one kind of hardware. `speed` is relative to the app's slowest."""

    variant: str
    instance_type: str
    model: str
    succeeded: int
    failed: int
    speed: float
    mean_runtime: Seconds | None
    cost_per_job: Dollars | None


class Oversized(TypedDict):
    """A resource of which a user's jobs of one kind request over twice their peak use."""

    user: str
    app: str | None
    step: str | None
    variant: str
    resource: Resource
    asked: float
    most_used: float
    enough: float
    jobs: int


class App(TypedDict):
    """An app's limits, and what its latest attempts show of its speeds, costs and resource use."""

    name: str
    running: int
    limits: Amounts | None
    hardware: list[AppOnHardware]
    oversized: list[Oversized]


class Apps(TypedDict):
    """The apps that the store knows of."""

    items: list[App]


class Budget(TypedDict):
    """A user's spending limit for each period."""

    amount: Dollars
    per: Period
    stop_running: bool
    renews_at: Time


class User(TypedDict):
    """A user's limits, use and spending.

    `accruing` is what work under way has cost beyond `spent`. `at_stake` is the part of the budget
    that is on hold, which includes that.
    """

    name: str
    role: Role
    share: float
    limits: Amounts | None
    running: Amounts
    queued: int
    recent_use: float
    budget: Budget | None
    spent: Dollars
    accruing: Dollars
    at_stake: Dollars | None
    cost_today: Dollars


class Users(TypedDict):
    """The users that the caller may see."""

    items: list[User]


class TestMessage(TypedDict):
    """How a test message to one target went. `error` is null if the target accepted it."""

    target: str
    service: str
    error: str | None


class TestMessages(TypedDict):
    """The test messages to each of a user's targets."""

    items: list[TestMessage]


class Costs(TypedDict):
    """An amount of money, split by what it paid for."""

    work: Dollars
    boot: Dollars
    idle: Dollars
    total: Dollars
    traffic: Dollars


class CostReport(TypedDict):
    """Costs over a range of days. `truncated` is true if the cheapest rows were left out."""

    since: Day
    until: Day
    columns: list[str]
    items: list[dict[str, str | float | None]]
    total: Costs
    spot_saving: float
    reuse_saving: Dollars
    truncated: bool


class UsageFigures(TypedDict):
    """What ended attempts were given, used and wasted. Null is not measured."""

    attempts: int
    unmeasured: int
    cpu_hours_asked: float
    cpu_hours: float
    cpu_hours_used: float | None
    cpu_hours_unused: float | None
    cpu_use: float | None
    gib_hours_asked: float
    gib_hours: float
    gib_hours_used: float | None
    gib_hours_unused: float | None
    memory_use: float | None
    gpu_hours: float
    gpu_hours_used: float | None
    gpu_hours_unused: float | None
    gpu_use: float | None
    cost: Dollars
    wasted: Dollars | None
    right_sized: int
    failed_with_less: int
    saved: Dollars


class UsageReport(TypedDict):
    """Usage from a day or a time. `truncated` is true if the least wasteful rows were left out."""

    since: str
    until: Day
    columns: list[str]
    items: list[dict[str, str | float | None]]
    total: UsageFigures
    oversized: list[Oversized]
    truncated: bool
