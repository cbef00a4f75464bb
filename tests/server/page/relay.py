"""A reverse proxy in front of a real server, which can pause an answer, cut it off, or go down."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PREFIX = "/behind/a/proxy"


class Relay:
    def __init__(self, server):
        self.upstream = server.http
        self.paths = []  # of every request
        self.connections = 0
        self.port = 0
        self._allowance = None  # the bytes of an answer's text that may pass; None for all
        self._is_cut = False
        self._changed = threading.Condition()
        self.start()
        self.url = f"http://127.0.0.1:{self.port}{PREFIX}/"

    def start(self):
        self._listener = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._listener.relay = self
        self.port = self._listener.server_port
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._listener.shutdown()
        self._listener.server_close()

    def let_through(self, tokens=None, cut=False):
        """Pauses each answer after that many tokens, or there closes its connection. The scripted model's are bytes."""
        with self._changed:
            self._allowance = tokens
            self._is_cut = cut
            self._changed.notify_all()

    def may_pass(self, tokens):
        def is_allowed():
            return self._allowance is None or tokens <= self._allowance

        with self._changed:
            self._changed.wait_for(lambda: is_allowed() or self._is_cut)
            return is_allowed()


class _Handler(BaseHTTPRequestHandler):
    def setup(self):
        super().setup()
        self.server.relay.connections += 1

    def do_GET(self):
        relay = self.server.relay
        relay.paths.append(self.path)
        if not self.path.startswith(f"{PREFIX}/"):
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = httpx.Request(
            self.command,
            relay.upstream.base_url.join(self.path.removeprefix(PREFIX)),
            headers=self.headers.items(),
            content=body,
        )
        response = relay.upstream.send(request)
        with suppress(ConnectionError):  # the page has hung up
            self.send_response(response.status_code)
            for name, value in response.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self._send_body(response)

    do_POST = do_GET

    def _send_body(self, response):
        if not response.headers["content-type"].startswith("text/event-stream"):
            self.wfile.write(response.content)
            return
        tokens = 0
        for line in response.content.splitlines(keepends=True):
            tokens += line.count(b'"source":')
            if not self.server.relay.may_pass(tokens):
                return
            self.wfile.write(line)

    def log_message(self, *arguments):
        pass
