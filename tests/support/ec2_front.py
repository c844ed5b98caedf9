"""Stands in front of moto, and adds what the real EC2 has and moto lacks."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit
from xml.sax.saxutils import escape


def error(code, message="refused", status=400):
    """A reply in the form of EC2's errors."""
    fault = f"<Code>{code}</Code><Message>{escape(message)}</Message>"
    xml = f"<Response><Errors><Error>{fault}</Error></Errors><RequestID>1</RequestID></Response>"
    return status, xml.encode()


class Ec2Front:
    def __init__(self, moto_url):
        self.calls = []
        """The parameters of each EC2 call."""
        self.intercept = lambda call: None
        """May return a reply, such as an `error`, in place of moto's."""
        self._moto = urlsplit(moto_url).netloc
        self._launches = {}
        self._lock = threading.Lock()
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status, reply = front._answer(dict(self.headers), body)
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def made(self, action):
        return [call for call in self.calls if call["Action"] == action]

    def _answer(self, headers, body):
        call = dict(parse_qsl(body.decode(), keep_blank_values=True))
        with self._lock:  # moto is not safe for several requests at once.
            if "Action" not in call:
                return self._forward(headers, body)
            self.calls.append(call)
            if reply := self.intercept(call):
                return reply
            if call["Action"] == "RunInstances":
                return self._launch(headers, call)
            return self._forward(headers, body)

    def _launch(self, headers, call):
        """EC2 launches as many as it can, and once for each token. moto does neither."""
        if earlier := self._launches.get(call["ClientToken"]):
            return earlier[1] if earlier[0] == call else error("IdempotentParameterMismatch")
        reply = self._forward(headers, urlencode({**call, "MinCount": call["MaxCount"]}).encode())
        if reply[0] == 200:
            self._launches[call["ClientToken"]] = call, reply
        return reply

    def _forward(self, headers, body):
        connection = http.client.HTTPConnection(self._moto)
        try:
            connection.request("POST", "/", body, {**headers, "Content-Length": str(len(body))})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()
