"""Puts the daemon together, and answers signals and systemd."""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import structlog
from aiohttp import web

from dispatcher import __version__, systemd
from dispatcher.config import Address, Config, ConfigError, load_config
from dispatcher.core.events import WindDown
from dispatcher.core.jobs import Refused
from dispatcher.loop import Loop
from dispatcher.statedir import TOKEN_FILE, URL_FILE, write_file
from dispatcher.store.database import StoreError, open_database
from dispatcher.store.history import History
from dispatcher.store.logs import LogFiles
from dispatcher.store.retention import sweep
from dispatcher.store.store import Store
from dispatcher.telemetry import Telemetry, configure_logging
from dispatcher.web.app import make_app
from drivers.contract import Tenure

log = structlog.get_logger()

REQUEST_GRACE = 0.5
"""At shutdown. Clients that follow logs or wait for jobs resume by themselves."""

WIND_DOWN_LIMIT = 900.0
SWEEP_INTERVAL = 60.0


class StartError(Exception):
    """The config is sound, but the daemon cannot start here."""


def serve(path: Path | None) -> None:
    """Runs until SIGTERM or SIGINT. Attempts and workers are left running."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    _run(load_config(path), path, private=False)


def serve_privately(path: Path | None, state_dir: Path, trial: str | None) -> None:
    """Serves one command, which holds our stdin open. Then it leaves nothing behind."""
    config = load_config(path, state_dir=state_dir)
    if trial:
        config = _for_trial(config, *trial.split("/", 1))
    _run(replace(config, listen=Address("127.0.0.1", 0)), path, private=True)
    shutil.rmtree(state_dir, ignore_errors=True)


def _for_trial(config: Config, name: str, instance_type: str) -> Config:
    """One worker of one type of one pool, and no second try."""
    pool = config.rules.pools[name]
    pool = replace(
        pool,
        instance_types=tuple(each for each in pool.instance_types if each.name == instance_type),
        include=(instance_type,),
        min_workers=0,
        max_workers=1,
        allow_processes=True,
    )
    rules = replace(config.rules, pools={name: pool}, max_failed_boots=1, max_fault_retries=0)
    return replace(config, rules=rules, drivers={name: config.drivers[name]})


def _run(config: Config, path: Path | None, private: bool) -> None:
    configure_logging()
    try:
        with open_database(config.state_dir) as engine:
            store = Store(engine)
            logs = LogFiles(config.state_dir / "logs")
            loop = Loop(config, store, History(engine), logs, Telemetry())
            asyncio.run(_main(loop, path, private))
    except Refused as refusal:
        raise ConfigError(f"{path or 'without a config'}: {refusal}") from None
    except (StoreError, OSError) as error:
        raise StartError(str(error)) from None


async def _main(loop: Loop, path: Path | None, private: bool) -> None:
    stop, hangup = asyncio.Event(), asyncio.Event()
    running = asyncio.get_running_loop()
    running.add_signal_handler(signal.SIGTERM, stop.set)
    running.add_signal_handler(signal.SIGINT, stop.set)
    running.add_signal_handler(signal.SIGHUP, stop.set if private else hangup.set)
    if private:
        running.add_reader(sys.stdin, stop.set)
    wound_down = True
    async with _listening(loop) as url, asyncio.TaskGroup() as group:
        duties = loop.run(), _reloads(loop, path, hangup), _sweeps(loop)
        tasks = [group.create_task(duty) for duty in duties]
        log.info("serving", url=url, state_dir=str(loop.config.state_dir), version=__version__)
        systemd.notify("READY=1", f"STATUS=Serving at {url}")
        await stop.wait()
        log.info("stopping")
        systemd.notify("STOPPING=1")
        if private:
            running.remove_reader(sys.stdin)
            wound_down = await _wind_down(loop)
        for task in tasks:
            task.cancel()
    if not wound_down:
        workers = loop.core.state.workers.values()
        left = ", ".join(worker.instance or f"launch {worker.launch}" for worker in workers)
        raise StartError(f"these instances may still exist; terminate them yourself: {left}")


@contextlib.asynccontextmanager
async def _listening(loop: Loop) -> AsyncIterator[str]:
    state_dir, (host, port) = loop.config.state_dir, loop.config.listen
    runner = web.AppRunner(
        make_app(loop, _admin_token(state_dir)),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=REQUEST_GRACE,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise StartError(f"cannot listen on {host}:{port}: {why}; change listen") from None
        host, port = runner.addresses[0][:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        write_file(state_dir / URL_FILE, f"{url}\n".encode())
        yield url
    finally:
        (state_dir / URL_FILE).unlink(missing_ok=True)
        await runner.cleanup()


def _admin_token(state_dir: Path) -> str:
    path = state_dir / TOKEN_FILE
    if not path.exists() or not path.read_text().strip():
        write_file(path, f"{secrets.token_hex(24)}\n".encode())
    return path.read_text().strip()


async def _reloads(loop: Loop, path: Path | None, hangup: asyncio.Event) -> None:
    while await hangup.wait():
        hangup.clear()
        try:
            config = await asyncio.to_thread(load_config, path)
            for key in ("listen", "state_dir"):
                if getattr(config, key) != getattr(loop.config, key):
                    raise ConfigError(f"{path}: {key}: changing this takes a restart")
            await loop.reconfigure(config)
        except Exception as error:  # Even a fault in a driver must not cost us the running config.
            loop.telemetry.reloads.labels("refused").inc()
            log.error("config refused; the old one stays", error=str(error))
            systemd.notify(
                f"STATUS=Serving with the old config: {str(error).partition(chr(10))[0]}"
            )
        else:
            loop.telemetry.reloads.labels("accepted").inc()
            log.info("config reloaded", pools=list(config.drivers))
            systemd.notify("STATUS=Serving with a reloaded config")


async def _sweeps(loop: Loop) -> None:
    while True:
        retention = loop.config.rules.retention
        try:
            while await asyncio.to_thread(sweep, loop.store, loop.logs, retention, time.time()):
                pass
        except (StoreError, OSError) as error:
            log.error("old jobs and logs could not be deleted", error=str(error))
        await asyncio.sleep(max(1, min(SWEEP_INTERVAL, retention.jobs, retention.logs)))


async def _wind_down(loop: Loop) -> bool:
    """Whether every instance was confirmed gone in time."""
    with contextlib.suppress(TimeoutError, StoreError):
        async with asyncio.timeout(WIND_DOWN_LIMIT):
            await loop.ask(WindDown())
            # A worker on this machine needs no confirming: its directory goes with ours.
            workers = loop.core.state.workers
            while any(w.attempts or w.offer.tenure is Tenure.RENTED for w in workers.values()):
                await asyncio.sleep(0.05)
                workers = loop.core.state.workers
            return True
    return False
