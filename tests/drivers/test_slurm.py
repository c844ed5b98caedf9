"""The slurm driver against a real Slurm, and the mistakes that its options may hold."""

import json
import math
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher.config import ConfigError, load_config
from dispatcher.fleet.allocations import keeper_for
from dispatcher.model.worker import PendingLaunch
from drivers.contract import (
    CLUSTER_TAG,
    POOL_TAG,
    BadConfiguration,
    Ending,
    InstanceState,
    Launch,
    NoCapacity,
    QuotaExceeded,
    RetryLater,
)
from drivers.slurm import listings, queue
from drivers.slurm.errors import failure
from drivers.slurm.submit_host import Reply
from tests.support.daemon import cli
from tests.support.system import until

TYPES = {"one": {"cpus": 1, "memory": "1GiB"}}


def load(directory, pool, name="hpc", cluster=None):
    cluster = cluster or f"c{secrets.token_hex(4)}"
    file = directory / "config.json"
    file.write_text(json.dumps({"cluster": cluster, "pools": {name: pool}}))
    config = load_config(file)
    driver = config.drivers[name]
    (offer,) = driver.offers(config.rules.pools[name].instance_types)

    def request(count=1, **tags):
        stored = PendingLaunch(token="t", pool=name, offer=offer, count=count, boot_script=None)
        tags |= {CLUSTER_TAG: cluster, POOL_TAG: name, **stored.tags("store")}
        return Launch(token="t", offer=offer, count=count, tags=tags, keeper=keeper_for(stored))

    return driver, request


def test_one_call_lists_all_allocations_and_the_accounts_other_jobs_are_never_touched(
    campus, tmp_path
):
    driver, request = load(tmp_path, campus.pool(TYPES, options={"partition": "closed"}))
    theirs = [
        campus.submit_as_user("--partition=closed", *options)
        for options in (["--job-name=mine"], ["--job-name=dispatcher-hpc", "--comment=a|b\nc"])
    ]
    ours = [each.id for each in driver.launch(request(3))]
    (calls := campus.directory / "calls").write_text("")

    listed = driver.instances()

    assert calls.read_text() == "squeue\n"
    assert sorted(each.id for each in listed) == ours
    assert all(each.queued and not (each.endpoint or each.expires_at) for each in listed)
    driver.terminate(theirs)
    driver.tag(theirs[0], {"a": "b"})
    driver.terminate([])
    driver.terminate([*ours[1:], *theirs])
    assert sorted(campus.states()) == [*theirs, ours[0]]
    assert "Comment" not in campus.show(theirs[0])[0]
    ended = [each for each in driver.instances() if each.state is InstanceState.TERMINATED]
    assert [each.ending for each in ended] == [Ending.REQUESTED] * 2


@pytest.fixture
def closed(campus, monkeypatch):
    """A pool whose allocations stay pending. Listings do not age, however slow the machine is."""
    monkeypatch.setattr(listings, "MAX_AGE", math.inf)
    return campus.pool(TYPES, options={"partition": "closed"})


def live(driver):
    return [each.id for each in driver.instances() if each.state is InstanceState.RUNNING]


def test_the_pools_of_one_account_share_one_squeue(campus, closed, tmp_path, monkeypatch):
    pools = [load(tmp_path, closed, name) for name in ("cpu", "gpu", "large")]
    launched = [[driver.launch(request())[0].id] for driver, request in pools]
    drivers = [driver for driver, _ in pools]
    (calls := campus.directory / "calls").write_text("")

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(live, drivers)) == launched
    assert list(map(live, drivers)) == launched
    assert calls.read_text() == "squeue\n" * 2

    monkeypatch.setattr(listings, "MAX_AGE", 0)
    assert list(map(live, drivers)) == launched
    assert calls.read_text() == "squeue\n" * 5


def test_a_pool_gets_no_listing_from_before_its_launch_or_cancel(closed, tmp_path, monkeypatch):
    (neighbour, _), (driver, request) = (load(tmp_path, closed, name) for name in ("cpu", "gpu"))
    answered, may_return, fetch = threading.Event(), threading.Event(), queue.allocations

    def slow_at_first(run, names):
        found = fetch(run, names)
        if not answered.is_set():
            answered.set()
            may_return.wait(60)
        return found

    monkeypatch.setattr(queue, "allocations", slow_at_first)
    with ThreadPoolExecutor(1) as threads:
        earlier = threads.submit(live, neighbour)
        assert answered.wait(60)
        (instance,) = driver.launch(request())
        may_return.set()
        assert earlier.result() == []
    assert live(driver) == [instance.id]

    live(neighbour), live(neighbour)
    driver.terminate([instance.id])
    assert live(driver) == []


def test_a_pool_with_another_environment_shares_no_listing(closed, tmp_path):
    elsewhere = closed | {"options": {"environment": {"PATH": str(tmp_path)}}}
    (driver, _), (other, _) = load(tmp_path, closed), load(tmp_path, elsewhere, "far")
    driver.instances()
    with pytest.raises(BadConfiguration, match="squeue was not found"):
        other.instances()


def test_destroy_cancels_the_configs_allocations_and_no_other_job(campus, closed, tmp_path):
    cluster = f"c{secrets.token_hex(4)}"
    pools = {"hpc": campus.pool(TYPES), "queued": closed}

    def launch(pool, name, cluster):
        driver, request = load(tmp_path, pool, name, cluster)
        return driver.launch(request())[0].id

    running, pending = (launch(pool, name, cluster) for name, pool in pools.items())
    theirs = [launch(closed, "hpc", "another"), launch(closed, "not-in-the-config", cluster)]
    theirs.append(campus.submit_as_user("--partition=closed", "--job-name=dispatcher-hpc"))
    until(lambda: campus.states()[running] == "RUNNING")
    config = {"cluster": cluster, "state_dir": str(tmp_path / "state"), "pools": pools}
    (file := tmp_path / "config.json").write_text(json.dumps(config))

    declined = cli("destroy", "--config", file, "--json", input="")
    assert (declined.returncode, len(campus.states())) == (1, 5)
    assert [(each["id"], each["description"]) for each in json.loads(declined.stdout)["items"]] == [
        (running, "dispatcher-hpc, running"),
        (pending, "dispatcher-queued, pending"),
    ]

    done = cli("destroy", "--config", file, "--yes")
    assert (done.returncode, sorted(campus.states())) == (0, theirs), done.stderr


@pytest.mark.parametrize("over_ssh", [False, True])
def test_text_in_options_and_tags_stays_text(campus, on_campus, tmp_path, over_ssh):
    text = f"a b'\"$(touch {on_campus}/run);`touch {on_campus}/run`|&*"
    (logs := on_campus / "it's $HOME").mkdir()
    logs.chmod(0o777)
    pool = campus.pool(TYPES, over_ssh)
    pool["options"].setdefault("environment", {})["TEXT"] = text
    pool["options"] |= {
        "sbatch_options": f"--mail-user={text}",
        "log_directory": str(logs),
        "setup": '#SBATCH --partition=closed\necho "$TEXT"; false',
    }
    driver, request = load(tmp_path, pool)

    (instance,) = driver.launch(request(note=f"{text}\n"))

    assert campus.ended(instance.id)[0]["JobState"] == "FAILED"
    assert driver.console(instance.id) == f"{text}\nThe pool's setup has failed.\n"
    assert driver.instances()[0].tags["note"] == f"{text}\n"
    assert list(on_campus.iterdir()) == [logs]


def test_a_running_allocation_expires_with_its_wall_time(campus, tmp_path):
    driver, request = load(tmp_path, campus.pool(TYPES, options={"time": "1h30m"}))
    driver.launch(request())

    (running,) = until(lambda: [each for each in driver.instances() if each.endpoint])

    assert running.expires_at - running.started_at == request().offer.lifetime == 5400


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        (TYPES, {"partition": "none"}, "invalid partition"),
        ({"huge": {"cpus": 1, "memory": "100TiB"}}, {}, "node configuration is not"),
        (TYPES, {"sbatch_options": "--no-such-thing"}, "unrecognized option"),
    ],
)
def test_what_slurm_refuses_is_a_bad_configuration(campus, tmp_path, types, options, message):
    driver, request = load(tmp_path, campus.pool(types, options=options))
    with pytest.raises(BadConfiguration, match=message):
        driver.launch(request())
    answers, refusal = driver.preflight([request().offer.instance_type])
    assert answers.ok and not refusal.ok and message in refusal.message


def test_a_login_node_with_another_key_is_sent_nothing(campus, tmp_path):
    pool = campus.pool(TYPES, over_ssh=True)
    pool["options"]["login"]["host_key"] = (campus.directory / "authorized_keys").read_text()
    driver, request = load(tmp_path, pool)
    with pytest.raises(BadConfiguration, match="host key"):
        driver.launch(request())
    assert campus.states() == {}


def test_a_host_without_slurm_says_so(tmp_path):
    options = {"environment": {"PATH": str(tmp_path)}}
    driver, _ = load(tmp_path, {"driver": "slurm", "instance_types": TYPES, "options": options})
    with pytest.raises(BadConfiguration, match="squeue was not found"):
        driver.instances()


@pytest.mark.parametrize(
    ("complaint", "kind"),
    [
        ("QOSMaxSubmitJobPerUserLimit\nJob violates accounting/QOS policy", QuotaExceeded),
        ("QOSMaxWallDurationPerJobLimit\nJob violates accounting/QOS policy", BadConfiguration),
        ("Required partition not available (inactive or drain)", NoCapacity),
        ("Socket timed out on send/recv operation", RetryLater),
        ("Unable to contact slurm controller (connect failure)", RetryLater),
        ("Something new", RetryLater),
    ],
)
def test_sbatchs_complaints_have_their_scopes(complaint, kind):
    assert type(failure("sbatch", Reply(1, "", f"sbatch: error: {complaint}"))) is kind


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"time": 60}}, "write it like 4h"),
        ({"options": {"sbatch_options": "--job=x"}}, "--job-name is the dispatcher's"),
        ({"options": {"sbatch_options": "-J x"}}, "write it like --reservation"),
        ({"options": {"partition": "a\nb"}}, "one line"),
        ({"options": {"log_directory": "%u"}}, "not valid"),
        ({"instance_types": {}}, "needs instance_types"),
    ],
)
def test_mistakes_in_the_config_are_named(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, {"driver": "slurm", "instance_types": TYPES, **settings})
