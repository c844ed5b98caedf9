"""S3 as moto serves it, behind a proxy that shows each request and can refuse or delay it."""

import base64
import hashlib
import http.client
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest

from tests.support import iam_needs
from tests.support.iam import Iam


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: dict

    @property
    def presigned(self):
        return "X-Amz-Signature" in self.query


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class Bucket:
    def __init__(self, moto_url):
        self.name = f"lab-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        self.calls = []
        self.intercept = lambda call: None
        """May wait, and may return a `refusal` in place of moto's reply."""
        self.iam = Iam(buckets=[self.name, "absent"])
        """The shipped policy, to which all requests but those of `client` are held."""
        self.client = boto3.client("s3", "us-east-1", endpoint_url=moto_url)
        self.client.create_bucket(Bucket=self.name)
        bucket, one_at_a_time = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def relay(self):
                body, parts = (
                    self.rfile.read(int(self.headers["Content-Length"] or 0)),
                    urlsplit(self.path),
                )
                call = Call(
                    self.command, parts.path, parse_qs(parts.query, True), dict(self.headers)
                )
                bucket.calls.append(call)
                denied = bucket.iam.refusal(iam_needs.of_s3(call))
                refused = refusal(403, "AccessDenied") if denied else bucket.intercept(call)
                if refused := refused or _unless_intact(self, call, body):
                    (status, data), headers = refused, {"Content-Length": len(refused[1])}
                else:
                    with one_at_a_time:
                        status, headers, data = _forward(moto_url, self, body)
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data * (self.command != "HEAD"))

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A worker may die in mid-request.
        self.settings = {"endpoint_url": f"http://127.0.0.1:{self._server.server_port}"}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.iam.check()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for item in listed.get("Contents", ())]

    def unfinished_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


def _unless_intact(request, call, body):
    """A bucket with Object Lock takes no part without its digest. moto checks none."""
    if (
        call.method != "PUT"
        or "partNumber" not in call.query
        or request.headers["x-amz-copy-source"]
    ):
        return None
    if not (claimed := request.headers["Content-MD5"]):
        return refusal(400, "InvalidRequest")
    intact = base64.b64decode(claimed) == hashlib.md5(body).digest()
    return None if intact else refusal(400, "BadDigest")


def _forward(url, request, body):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    try:
        sent = {k: v for k, v in request.headers.items() if k.lower() != "expect"}
        connection.request(request.command, request.path, body or None, sent)
        reply = connection.getresponse()
        data, headers = reply.read(), {k.title(): v for k, v in reply.headers.items()}
        headers.pop("Transfer-Encoding", None)
        return reply.status, {"Content-Length": len(data), **headers}, data
    finally:
        connection.close()


@pytest.fixture
def bucket(moto_server):
    made = Bucket(moto_server)
    yield made
    made.close()
