"""Submissions share a registry's answer only if it is no older than they are."""

import asyncio
import threading

from dispatcher.config import load_config
from dispatcher.data.services import DataServices
from dispatcher.store import origins
from dispatcher.store.database import open_database
from dispatcher.store.history import History
from dispatcher.store.store import Store
from tests.support.loopback import Server

OLD, NEW = (f"sha256:{digit * 64}" for digit in "12")


async def test_submissions_that_come_during_a_lookup_share_the_next_one(tmp_path):
    asked, may_answer, pushed, answers = threading.Event(), threading.Event(), [OLD], []

    def respond(request):
        answers.append(digest := pushed[-1])
        asked.set()
        may_answer.wait()
        request.reply(200, headers={"Docker-Content-Digest": digest})

    (file := tmp_path / "config.json").write_text("{}")
    config = load_config(file, state_dir=tmp_path / "state")
    with open_database(config.state_dir) as engine, Server(respond) as registry:
        history, tag = History(engine), f"{registry.address}/tool:latest"
        digests = DataServices(config, Store(engine), history).digests
        digests.begin("s-0", [tag])
        await asyncio.to_thread(asked.wait)
        pushed.append(NEW)
        later = [f"s-{number}" for number in range(1, 50)]
        for submission in later:
            digests.begin(submission, [tag])
        may_answer.set()

        for submission, digest in {"s-0": OLD, **dict.fromkeys(later, NEW)}.items():
            assert (await digests.resolve(submission, tag)).digest == digest
            assert history.ask(origins.digest_of, submission, tag) == digest
    assert answers == [OLD, NEW]
