"""The yardstick for single submits: aiohttp and grouped SQLite commits, and nothing else."""

import asyncio
import itertools
import json
import sqlite3
import sys
from typing import NoReturn

from aiohttp import web

from benchmarks.rig.children import say


class _Jobs:
    def __init__(self, file: str) -> None:
        self._database = sqlite3.connect(file, check_same_thread=False)
        # As durable as the daemon's store.
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("PRAGMA synchronous = FULL")
        self._database.execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY, spec TEXT)")
        self._ids = itertools.count()
        self._waiting: list[tuple[int, str, asyncio.Future[None]]] = []
        self._mail = asyncio.Event()

    async def post(self, request: web.Request) -> web.Response:
        id, spec = next(self._ids), json.dumps(await request.json())
        committed = asyncio.get_running_loop().create_future()
        self._waiting.append((id, spec, committed))
        self._mail.set()
        await committed
        return web.json_response({"ids": [id]}, status=201)

    async def keep_committing(self) -> NoReturn:
        while True:
            await self._mail.wait()
            self._mail.clear()
            group, self._waiting = self._waiting, []
            await asyncio.to_thread(self._commit, [(id, spec) for id, spec, _ in group])
            for _, _, committed in group:
                committed.set_result(None)

    def _commit(self, rows: list[tuple[int, str]]) -> None:
        with self._database:
            self._database.executemany("INSERT INTO jobs VALUES (?, ?)", rows)

    def count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM jobs").fetchone()[0])


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _serve(file: str) -> None:
    jobs, app = _Jobs(file), web.Application()
    app.add_routes([web.post("/api/v1/jobs", jobs.post), web.get("/healthz", _health)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    committing = asyncio.create_task(jobs.keep_committing())
    say(f"http://127.0.0.1:{runner.addresses[0][1]}")
    while await asyncio.to_thread(sys.stdin.readline):
        say(jobs.count())
    committing.cancel()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
