"""The routes, request fields, response fields and metrics of a real server process."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.release.support import GORGON
from tests.release.surface import requests

_KEY = "a-key"
_PAGES = ("/", "/health", "/metrics", "/v1/models", "/v1/models/tiny", "/v1/models/another")
_TIMEOUT_SECONDS = 120


def observe(release):
    with _served(release / "bundles" / "eagle3") as client:
        chat = {"messages": requests.MESSAGES, "max_tokens": 4}
        completion = {"prompt": "Hello", "max_tokens": 4}
        return {
            *_pages(client),
            *_generation(client, "/chat/completions", chat, requests.CHAT_FIELDS, requests.CHAT_ANSWERS),
            *_generation(client, "/completions", completion, requests.COMPLETION_FIELDS, requests.COMPLETION_ANSWERS),
            *_errors(client),
            *_metrics(client),  # last, since a label appears with the first request that has it
        }


@contextmanager
def _served(bundle):
    command = [*GORGON, "serve", bundle, "--port", "0", "--model-name", "tiny", "--max-body", "10000"]
    environment = {**os.environ, "GORGON_API_KEY": _KEY}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            printed = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", printed)):
                line = process.stderr.readline()
                assert line, f"the server stopped: {printed}"
                printed += line
            headers = {"authorization": f"Bearer {_KEY}"}
            with httpx.Client(
                base_url=address[0], headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False
            ) as client:
                yield client
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


def _response(name, response):
    media_type = response.headers["content-type"].partition(";")[0]
    facts = {f"{name} gives {response.status_code} {media_type}"}
    if media_type == "application/json":
        facts |= requests.shape(f"{name} body", response.json())
    if media_type == "text/event-stream":
        *chunks, last = re.findall(r"^data: (.*)", response.text, re.MULTILINE)
        facts |= {f"{name} ends with {last}", *requests.shape(f"{name} chunks", list(map(json.loads, chunks)))}
    return facts


def _pages(client):
    facts = set()
    for path in _PAGES:
        facts |= _response(f"GET {path}", client.get(path))
        facts.add(f"GET {path} without the key gives {client.get(path, headers={'authorization': ''}).status_code}")
    return facts


def _generation(client, path, least, fields, answers):
    route = f"POST /v1{path}"
    facts = {f"POST {path} gives {client.post(path, json=least).status_code}"}
    for given in fields:
        facts.add(f"{route} with {given} gives {client.post(f'/v1{path}', json=least | given).status_code}")
    for body in answers:
        facts |= _response(route, client.post(f"/v1{path}", json=body))
        facts |= _response(f"{route} streamed", client.post(f"/v1{path}", json=body | requests.STREAMED))
    return facts


def _errors(client):
    bodies = {
        "an unknown field": {"prompt": "Hello", "no_such_field": 1},
        "a prompt past the context": {"prompt": "a" * 3000},
        "a body past the limit": {"prompt": "a" * 11000},
    }
    facts = set()
    for name, body in bodies.items():
        facts |= _response(name, client.post("/v1/completions", json=body))
    return facts


def _metrics(client):
    facts = set()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if not family.name.startswith("gorgon_") or family.name.endswith("_created"):
            continue  # prometheus_client's own
        facts.add(f"metric {family.name} is a {family.type}")
        for sample in family.samples:
            facts.add(f"metric {sample.name} exists")
            facts |= {f"metric {sample.name} has {label}={value}" for label, value in sample.labels.items()}
    return facts
