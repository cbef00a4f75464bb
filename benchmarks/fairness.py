"""What one heavy request costs the server's other clients. Memory is read from /proc, so this needs Linux."""

import json
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.page import Table
from benchmarks.serving import gorgon_process
from benchmarks.settings import SMALLEST_MODEL, Settings
from gorgon.runtime.scheduling.memory import megabytes
from gorgon.server.settings import MAX_BODY

_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_SHORT_TOKENS = 7  # no heavy prompt has this length, which finds the short requests in the trace
_HEALTH_INTERVAL = 0.02  # seconds
_MEMORY_INTERVAL = 0.02
_SMALLEST_POOL_KB = 1 << 20
_MAPPING = re.compile(r"^(\w+)-.*?^Size: +(\d+).*?^Rss: +(\d+)", re.MULTILINE | re.DOTALL)  # in kB
_SHORT_INTERVAL = 0.5
_UNREAD_SECONDS = 30
_MOST_VALUES = 65_000  # just within the limit on a body's values


class Heavy(NamedTuple):
    name: str
    path: str
    fields: dict[str, Any]
    reads: bool = True


def _ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(20, 250), k=count)


def _schema(number: int, properties: int) -> dict[str, Any]:
    field = {"type": "string", "description": "Some words"}
    return {"type": "object", "properties": {f"key_{number}_{index}": field for index in range(properties)}}


def heavy_requests() -> list[Heavy]:
    hello = {"messages": [{"role": "user", "content": "Tell a long story."}]}
    choices = hello | {"n": 64, "ignore_eos": True, "max_tokens": 128}
    ranked = choices | {"logprobs": True, "top_logprobs": 20}
    echo = {"echo": True, "logprobs": 20, "max_tokens": 1}
    tiny = {"role": "user", "content": "a"}
    stops = [f"{number:x>1024}" for number in range(64)]
    brief = hello | {"max_tokens": 16}
    functions = [{"name": f"tool_{number}", "parameters": _schema(number, 1)} for number in range(128)]
    return [
        Heavy("a prompt of 8,000 tokens", _COMPLETIONS, {"prompt": _ids(8000), "max_tokens": 1}),
        Heavy("n=64, with 64 stop strings", _CHAT, choices | {"stop": stops}),
        Heavy("echo, 20 logprobs, n=64, 2,000 tokens", _COMPLETIONS, echo | {"prompt": _ids(2000), "n": 64}),
        Heavy("the same, streamed", _COMPLETIONS, echo | {"prompt": _ids(2000), "n": 64, "stream": True}),
        Heavy(
            "echo, 20 logprobs, 64 prompts of 250", _COMPLETIONS, echo | {"prompt": [_ids(250, i) for i in range(64)]}
        ),
        Heavy("chat, 20 logprobs, n=64, 128 tokens each", _CHAT, ranked),
        Heavy("the same, streamed and never read", _CHAT, ranked | {"stream": True}, reads=False),
        Heavy("4 MiB of text", _CHAT, {"messages": [{"role": "user", "content": "a <|b " * (MAX_BODY // 6 - 20)}]}),
        Heavy("4 MiB of token ids", _COMPLETIONS, {"prompt": [999] * (MAX_BODY // 4 - 20)}),
        Heavy("4 MiB of empty lists", _CHAT, hello | {"metadata": [[]] * (MAX_BODY // 3 - 50)}),
        Heavy("21,000 tiny messages", _CHAT, {"messages": [tiny] * (_MOST_VALUES // 3)}),
        Heavy("65,000 invalid messages", _CHAT, {"messages": [{}] * _MOST_VALUES}),
        Heavy("a schema of 35 kB, n=64", _CHAT, brief | {"n": 64, "json_schema": _schema(0, 600)}),
        Heavy("a schema of 20,000 properties", _CHAT, brief | {"json_schema": _schema(0, 20_000)}),
        Heavy("128 tools", _CHAT, brief | {"tools": [{"function": function} for function in functions]}),
        Heavy("Responses, 16,000 tiny items", "/v1/responses", {"input": [tiny] * 16_000}),
        Heavy("Messages, 21,000 tiny turns", "/v1/messages", {"messages": [tiny] * (_MOST_VALUES // 3)}),
    ]


def _send(http: httpx.Client, heavy: Heavy, body: bytes) -> int:
    with http.stream("POST", heavy.path, content=body) as response:
        if heavy.reads:
            for _ in response.iter_raw():
                pass
        else:
            time.sleep(_UNREAD_SECONDS)
        return response.status_code


def _highest(reading: Callable[[], float], interval: float, until: Future[Any]) -> float:
    highest = reading()
    while not until.done():
        time.sleep(interval)
        highest = max(highest, reading())
    return highest


def _steps_of_short_requests(trace: Path) -> int:
    """Returns the most that any of them took, from the step under way when it came to the one that answered it."""
    events = json.loads(trace.read_text())
    steps = [(event["ts"], event["ts"] + event["dur"]) for event in events if event["name"] == "step"]
    ends = {event["id"]: event["ts"] for event in events if event["ph"] == "e"}
    shorts = [event for event in events if event["ph"] == "b" and event["args"]["prompt_tokens"] == _SHORT_TOKENS]
    return max(sum(short["ts"] < end and start < ends[short["id"]] for start, end in steps) for short in shorts)


def _resident_bytes(pid: int, of_pools: bool) -> int:
    """Returns what is resident of the K/V pools, which are by far the largest mappings, or of all the others."""
    listed = _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text())
    # A mapping that grows while the file is read is listed again.
    mappings = {address: (int(size), int(resident)) for address, size, resident in listed}
    return 1024 * sum(resident for size, resident in mappings.values() if (size >= _SMALLEST_POOL_KB) == of_pools)


def _watch(url: str, pid: int, heavy: Heavy) -> tuple[int, float, int, int]:
    """Returns the request's status, the slowest /health, and the bytes that K/V and all else took meanwhile."""
    body = json.dumps(heavy.fields, separators=(",", ":")).encode()
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as http, ThreadPoolExecutor(5) as pool:

        def memory() -> int:
            return _resident_bytes(pid, of_pools=False)

        def kv_memory() -> int:
            return _resident_bytes(pid, of_pools=True)

        def health() -> float:
            return http.get("/health").raise_for_status().elapsed.total_seconds()

        def short() -> float:
            fields = {"prompt": _ids(_SHORT_TOKENS), "max_tokens": 1}
            return http.post(_COMPLETIONS, json=fields).raise_for_status().elapsed.total_seconds()

        # The weights and the workspace are committed as they are used, so this fills every row of a step.
        warm_up = {"prompt": [_ids(64, -seed) for seed in range(1, 5)], "echo": True, "logprobs": 1, "max_tokens": 1}
        http.post(_COMPLETIONS, json=warm_up).raise_for_status()
        memory_before = memory()
        kv_before = kv_memory()
        status = pool.submit(_send, http, heavy, body)
        probes = (
            (health, _HEALTH_INTERVAL),
            (memory, _MEMORY_INTERVAL),
            (kv_memory, _SHORT_INTERVAL),
            (short, _SHORT_INTERVAL),
        )
        watchers = [pool.submit(_highest, reading, interval, status) for reading, interval in probes]
        slowest, most_memory, most_kv, _ = (watcher.result() for watcher in watchers)
    return status.result(), slowest, int(most_kv) - kv_before, int(most_memory) - memory_before


def measure(model: str, threads: int, heavy: Heavy) -> list[str]:
    """Returns the request's row. It gets a server of its own, which has no freed memory to reuse."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        with gorgon_process(model, "--quantization", "q8", "--threads", threads, "--trace", trace) as (url, pid):
            status, slowest, kv_bytes, other_bytes = _watch(url, pid, heavy)
        steps = _steps_of_short_requests(trace)
    memory = [f"{megabytes(size)} MB" for size in (other_bytes, kv_bytes)]
    return [heavy.name, str(status), f"{slowest * 1e3:,.0f} ms", str(steps), *memory]


def tables(settings: Settings) -> Iterator[Table]:
    """The smallest model is the hardest for the server, as its tokens come fastest."""
    settings.engine(SMALLEST_MODEL, "q8", "auto").close()  # no server then has the compiler in its memory
    rows = [measure(SMALLEST_MODEL, settings.threads, heavy) for heavy in heavy_requests()]
    columns = ("request", "status", "slowest `/health`", "steps for a short request", "memory gained", "K/V besides")
    yield Table("fairness", columns, rows)
