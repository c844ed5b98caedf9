"""Signed links: what one opens, for how long, and on which daemons."""

import http.client
import urllib.request

import pytest
from yarl import URL

from dispatcher.web.signed_links import sign, signer_of
from tests.support.daemon import THIS_MACHINE, token_of, users
from tests.support.postgresql import only_postgresql

LOG = URL("/api/v1/jobs/j-1/logs?stream=stdout")
SIGNED = sign(LOG, "secret", b"ann", expiry=100)


def test_a_link_lasts_until_its_expiry_and_only_with_its_token_and_store():
    assert signer_of(SIGNED, "secret", [b"bob", b"ann"], now=100) == b"ann"
    assert signer_of(SIGNED, "secret", [b"bob", b"ann"], now=101) is None
    assert signer_of(SIGNED, "secret", [b"bob"], now=0) is None
    assert signer_of(SIGNED, "another", [b"ann"], now=0) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("j-1", "j-2"),
        ("stdout", "stderr"),
        ("?", "?follow=true&"),
        ("=100.", "=999."),
        ("=100", "=é"),
    ],
)
def test_a_changed_link_is_refused(old, new):
    assert signer_of(URL(str(SIGNED).replace(old, new)), "secret", [b"ann"], now=0) is None


@only_postgresql
def test_a_link_works_on_every_daemon_and_dies_with_its_token(serve, tmp_path):
    pools = {"here": {**THIS_MACHINE["pools"]["here"], "allow_processes": ["ann"]}}
    config = {"pools": pools, "users": users(tmp_path, ann={})}
    daemons = leader, follower = serve(config), serve(config)
    job = {"command": ["sh", "-c", "seq 400000 | tee out"], "outputs": [{"path": "out"}]}
    (id,) = leader.client_for(token_of("ann")).submit(job).ids
    leader.ended(id)
    content = leader.client.logs(id)

    def link(daemon, what, token):
        path = f"/api/v1/jobs/{id}/{what}/link"
        return daemon.http("GET", path, Authorization=f"Bearer {token}").json["url"]

    def fetch(daemon, url, method="GET"):
        return daemon.http(method, url, Authorization=None)

    links = [link(each, what, token_of("ann")) for each in daemons for what in ("files/0", "logs")]
    for daemon in daemons:
        for url in links:
            reply = fetch(daemon, url)
            assert (reply.status, reply.body) == (200, content)
            assert reply.headers["Content-Disposition"].startswith("attachment")
            assert reply.headers["Content-Security-Policy"].startswith("sandbox")
        # Each daemon has an admin's token of its own.
        assert fetch(daemon, link(daemon, "files/0", daemon.token)).body == content
    query = links[0].partition("?")[2]
    assert fetch(follower, f"/api/v1/jobs/{id}?{query}").status == 401
    assert fetch(follower, f"/api/v1/jobs/{id}/cancel?{query}", "POST").status == 401

    links = [link(follower, what, token_of("ann")) for what in ("files/0", "logs")]
    (tmp_path / "ann.token").write_text("a-new-token-0123456789")
    for daemon in daemons:
        daemon.reload()
        assert [fetch(daemon, url).status for url in links] == [401, 401]


def test_a_download_by_a_link_outlasts_a_reload_but_not_its_token(serve, tmp_path):
    daemon = serve({**THIS_MACHINE, "users": users(tmp_path, root={"role": "admin"})})
    size = 40 * 2**20  # More than the sockets' buffers hold.
    id = daemon.run(f"head -c {size} /dev/zero >out", outputs=[{"path": "out"}])["id"]
    as_root = f"Bearer {token_of('root')}"
    link = daemon.http("GET", f"/api/v1/jobs/{id}/files/0/link", Authorization=as_root).json
    with urllib.request.urlopen(daemon.url + link["url"]) as reply:
        daemon.reload()
        assert len(reply.read()) == size
    with urllib.request.urlopen(daemon.url + link["url"]) as reply:
        (tmp_path / "root.token").write_text("a-new-token-0123456789")
        daemon.reload()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            reply.read()
