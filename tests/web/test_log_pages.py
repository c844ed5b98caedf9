"""Reading a log in pages, forwards and backwards, across the gap that retention leaves."""

import base64

from tests.support.daemon import THIS_MACHINE
from tests.support.postgresql import both_stores

WRITTEN = "".join(f"{number}\n" for number in range(1, 400_001)).encode()


@both_stores
def test_pages_in_either_direction_hold_all_that_is_stored(serve):
    daemon = serve({**THIS_MACHINE, "retention": {"log_size": "1MiB"}})
    id = daemon.ended(daemon.submit("seq 400000"))["id"]

    def page(query):
        reply = daemon.http("GET", f"/api/v1/jobs/{id}/logs/page?{query}").json
        start, data = reply["offset"], base64.b64decode(reply["data"])
        assert (reply["size"], reply["ended"]) == (len(WRITTEN), True)
        assert data == WRITTEN[start : start + len(data)] and 0 < len(data) <= 65536
        return start, data

    forwards, offset = [], 0
    while offset < len(WRITTEN):
        start, data = page(f"offset={offset}")
        forwards.append(data)
        offset = start + len(data)

    offset, data = page("")
    assert WRITTEN[offset - 1 :] == b"\n" + data
    backwards = [data]
    while offset:
        offset, data = page(f"before={offset}")
        backwards.insert(0, data)

    stored = b"".join(forwards)
    assert b"".join(backwards) == stored
    assert stored.startswith(b"1\n2\n") and len(stored) < len(WRITTEN)
    assert daemon.http("GET", f"/api/v1/jobs/{id}/logs/page?offset=1&before=2").status == 422
