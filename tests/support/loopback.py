"""The HTTP server under the stand-ins. Each gives it a function that answers a request."""

import http.server
import ssl
import sys
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.respond(self)

    do_GET = do_PUT = do_HEAD = do_POST = do_PATCH = do_DELETE = serve

    def reply(self, status, body=b"", headers=None, cut=None):
        """With `cut`, it hangs up after so many bytes."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut] if self.command != "HEAD" else b"")
        self.close_connection |= cut is not None

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """On loopback, from `start` to `stop`, or for the length of a `with`."""

    request_queue_size = 128

    def __init__(self, respond, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond = respond
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def handle_error(self, *about):
        """Clients get killed in mid-request. A fault of the stand-in's own is shown."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*about)

    def start(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self):
        self.shutdown()
        self.server_close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
