"""A mock of the Hugging Face Hub, for the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "ab" * 20
ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?")
# How the Hub refuses a gated repository's files: without a token, before the terms are accepted, and to a narrow token.
REFUSALS = {
    "org/gated-anonymous": (401, {"X-Error-Code": "GatedRepo"}),
    "org/gated": (403, {"X-Error-Code": "GatedRepo"}),
    "org/gated-narrow": (403, {"X-Error-Message": "Please enable access to public gated repositories in your token."}),
}


def encoded(body):
    return body.encode() if isinstance(body, str) else body


def etag(body):
    return hashlib.sha1(encoded(body)).hexdigest()


def commit(server, repo, files, revision="main"):
    """Adds a commit with these files, moves a branch or a tag to it, and returns its hash."""
    digest = hashlib.sha1(repr(sorted((name, etag(body)) for name, body in files.items())).encode()).hexdigest()
    server.commits[repo, digest] = files
    server.refs[repo, revision] = digest
    return digest


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        repo, action, revision, name = ROUTE.fullmatch(self.path.split("?")[0]).groups()
        revision = unquote(revision or "main")
        name = unquote(name or "")
        digest = server.refs.get((repo, revision), COMMIT if revision == "main" else revision)
        files = server.repos.get(repo) if digest == COMMIT else server.commits.get((repo, digest))
        if files is None and repo in server.repos:
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif files is None:
            self.reply({"org/forbidden": 403, "org/down": 500}.get(repo, 404))
        elif action == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(encoded(body)), "oid": etag(body)}
                for name, body in files.items()
            ]
            self.reply(200, json.dumps(entries))
        elif action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": repo, "sha": digest, "siblings": siblings}))
        elif repo in REFUSALS:
            status, headers = REFUSALS[repo]
            self.reply(status, headers=headers)
        elif name in server.lost or name not in files:
            self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        else:
            if self.command == "GET":
                server.sent.append(name)
            self.reply(200, files[name], {"X-Repo-Commit": digest, "ETag": etag(files[name])})

    do_HEAD = do_GET

    def reply(self, status, body="", headers=None):
        body = encoded(body)
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client may want only a header
                self.wfile.write(body)

    def log_message(self, *args):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@contextmanager
def mock_hub(repos, cache, monkeypatch):
    """`repos` holds each repository's files by name, at `COMMIT`.

    The server lists its `requests` and the files that it has `sent`, and lacks the files in `lost`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.repos = repos
        server.requests = []
        server.sent = []
        server.lost = set()
        server.commits = {}
        server.refs = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()
