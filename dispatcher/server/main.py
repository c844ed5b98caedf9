"""Puts the daemon together, and answers signals and systemd."""

import asyncio
import contextlib
import gc
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import structlog

from dispatcher import __version__
from dispatcher.config import Address, Config, ConfigError, load_config
from dispatcher.core.events import Refused, WindDown
from dispatcher.daemon import allocator, systemd
from dispatcher.daemon.leadership import Leadership
from dispatcher.daemon.loop import TICK
from dispatcher.daemon.task_group import failing_together
from dispatcher.daemon.telemetry import configure_logging
from dispatcher.model.users import ADMIN
from dispatcher.model.worker import Worker
from dispatcher.server.listener import Listener, check_held
from dispatcher.server.reloading import Reloader
from dispatcher.store.database import open_database
from dispatcher.store.errors import StoreError
from drivers.contract import Tenure

log = structlog.get_logger()

WIND_DOWN_LIMIT = 900.0
"""The most seconds that a private daemon waits for its instances to be confirmed gone."""
_THREAD_SLICE = 0.0005
"""Python's thread switch interval.

While a thread computes, each system call of the event loop waits this long for the GIL.
"""


class StartError(Exception):
    """The config is sound, but the daemon cannot start here."""


def serve(path: Path | None) -> None:
    """Run the daemon until SIGTERM or SIGINT. Attempts and workers are left running."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    _run(load_config(path), path, private=False, held=systemd.take_sockets())


def serve_privately(path: Path | None, state_dir: Path, test_instance: str | None) -> None:
    """Run a daemon for one command, until that closes the daemon's stdin.

    Then cancel all jobs, terminate all workers and delete `state_dir`. `test_instance` is a cloud
    test's `POOL/TYPE`.
    """
    config = load_config(path, state_dir=state_dir)
    if test_instance:
        pool, instance_type = test_instance.split("/", 1)
        config = _for_cloud_test(config, pool, instance_type)
    alone = replace(
        config, listen=Address("127.0.0.1", 0), tls=None, database=None, tokens={}, token_files={}
    )
    _run(alone, path, private=True)
    shutil.rmtree(state_dir, ignore_errors=True)


def _for_cloud_test(config: Config, name: str, instance_type: str) -> Config:
    """Return the config cut down to one worker of one type of one pool.

    The worker is kept between the jobs, and nothing gets a second try. The user has been told the
    price, so the cost cap does not apply.
    """
    pool = config.rules.pools[name]
    pool = replace(
        pool,
        instance_types=tuple(each for each in pool.instance_types if each.name == instance_type),
        include=(instance_type,),
        min_workers=0,
        max_workers=1,
        capped=False,
        allow_processes=frozenset([ADMIN]),
    )
    rules = replace(
        config.rules, pools={name: pool}, max_failed_boots=1, max_fault_retries=0, idle_timeout=3600
    )
    return replace(config, rules=rules, drivers={name: config.drivers[name]})


def _run(
    config: Config, path: Path | None, private: bool, held: Sequence[socket.socket] = ()
) -> None:
    configure_logging()
    sys.setswitchinterval(_THREAD_SLICE)
    allocator.share_one_arena()
    for name, pool in config.rules.pools.items():
        if config.database and pool.driver == "local":
            advice = "if other hosts' daemons share the database, use the static driver"
            log.warning("a local pool is within reach of this host only", pool=name, advice=advice)
    try:
        check_held(held, config.listen)
        with open_database(config.state_dir, config.database) as engine:
            gc.freeze()  # No collection need look through the modules; see `daemon/gc_tuning.py`.
            asyncio.run(_main(Leadership(config, engine), path, private, held))
    except Refused as refusal:
        raise ConfigError(f"{path or 'without a config'}: {refusal}") from None
    except (StoreError, OSError) as error:
        raise StartError(str(error)) from None


async def _main(
    leadership: Leadership, path: Path | None, private: bool, held: Sequence[socket.socket]
) -> None:
    stop, reloader = asyncio.Event(), Reloader(leadership, path)
    event_loop = asyncio.get_running_loop()
    event_loop.add_signal_handler(signal.SIGTERM, stop.set)
    event_loop.add_signal_handler(signal.SIGINT, stop.set)
    event_loop.add_signal_handler(signal.SIGHUP, stop.set if private else reloader.request)
    if private:
        event_loop.add_reader(sys.stdin, stop.set)
    listener = Listener(leadership, held, _never_reload if private else reloader.reload)
    left: list[Worker] = []
    async with listener.listening(), failing_together() as group:
        tasks: list[asyncio.Task[None]] = [
            group.create_task(leadership.run()),
            group.create_task(reloader.run(listener)),
        ]
        await _wait_for_any(leadership.settled, stop)
        if not stop.is_set():
            await listener.accept_held()
            _announce_ready(leadership, listener)
        tasks.append(group.create_task(_feed_watchdog(leadership)))
        await stop.wait()
        log.info("stopping")
        systemd.notify("STOPPING=1")
        await listener.release_held()
        if private:
            event_loop.remove_reader(sys.stdin)
            left = await _wind_down(leadership)
            if leadership.loop:
                await leadership.loop.notifier.flush()
        for task in tasks:
            task.cancel()
    if left:
        names = ", ".join(worker.instance or f"launch {worker.launch}" for worker in left)
        raise StartError(f"these instances may still exist; terminate them yourself: {names}")


async def _never_reload() -> str:
    return "this daemon lives for one command, and does not reload"


def _announce_ready(leadership: Leadership, listener: Listener) -> None:
    listener.publish()
    log.info(
        "serving", url=listener.url, state_dir=str(leadership.config.state_dir), version=__version__
    )
    systemd.notify("READY=1", f"STATUS=Serving at {listener.url}")


async def _wait_for_any(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    _, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in pending:
        wait.cancel()


async def _feed_watchdog(leadership: Leadership) -> None:
    """Feed systemd's watchdog while the daemon ticks, so a stuck commit or core gets a restart."""
    fed_for = None
    while True:
        if leadership.ticked_at != fed_for:
            fed_for = leadership.ticked_at
            systemd.notify("WATCHDOG=1")
        await asyncio.sleep(TICK)


def _must_be_terminated(worker: Worker) -> bool:
    return worker.offer.tenure is Tenure.RENTED or worker.offer.allocation is not None


async def _wind_down(leadership: Leadership) -> list[Worker]:
    """End all jobs and workers, and return the workers that were not confirmed gone in time."""
    left: list[Worker] = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WIND_DOWN_LIMIT):
            while True:
                if loop := leadership.loop:
                    with contextlib.suppress(StoreError):
                        if not loop.queries.is_winding_down:
                            await loop.ask(WindDown())
                        # An empty local worker needs no wait: it is deleted with the state dir.
                        workers = loop.queries.workers.values()
                        left = [w for w in workers if w.attempts or _must_be_terminated(w)]
                        if not left:
                            break
                await asyncio.sleep(0.05)
    return left
