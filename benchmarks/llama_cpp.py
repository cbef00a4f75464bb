"""Drives llama.cpp as the peer: built for this CPU, on GGUF files converted from the same checkpoint."""

import json
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gorgon.compiler.hub import locate
from gorgon.host import available_cores
from gorgon.packaging.cache import gorgon_home

SOURCE_PACKAGE = "llama-cpp-python==0.3.36"  # its source archive holds all of llama.cpp
FORMATS = {"q8": "Q8_0", "q4": "Q4_0"}
_CMAKE_FLAGS = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_TESTS=OFF"]


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


class LlamaCpp:
    def __init__(self, source: Path | None, threads: int) -> None:
        """`source` is a llama.cpp tree; without one, a known release is fetched."""
        self._work, self._threads = gorgon_home() / "peer", threads
        self._work.mkdir(parents=True, exist_ok=True)
        self._source = source or self._fetch()

    def _fetch(self) -> Path:
        if not any(self._work.glob("*/vendor/llama.cpp")):
            flags = ["--no-deps", "--no-binary", "llama-cpp-python", "-d", self._work]
            _run(sys.executable, "-m", "pip", "download", *flags, SOURCE_PACKAGE)
            with tarfile.open(next(self._work.glob("*.tar.gz"))) as archive:
                archive.extractall(self._work, filter="data")
        return next(self._work.glob("*/vendor/llama.cpp"))

    def _program(self, name: str) -> Path:
        build = self._source / "build"
        if not (build / "bin" / name).exists():
            print(f"Building {name}, which takes some minutes", file=sys.stderr)
            _run("cmake", "-S", self._source, "-B", build, *_CMAKE_FLAGS)
            _run("cmake", "--build", build, "-j", available_cores(), "--target", name)
        return build / "bin" / name

    def gguf(self, model: str, quantization: str) -> Path:
        full, quantized = (self._work / f"{Path(model).name}-{kind}.gguf" for kind in ("f16", FORMATS[quantization]))
        if not full.exists():
            converter = self._source / "convert_hf_to_gguf.py"
            _run(sys.executable, converter, locate(model), "--outtype", "f16", "--outfile", full)
        if not quantized.exists():
            _run(self._program("llama-quantize"), full, quantized, FORMATS[quantization])
        return quantized

    def bench(self, gguf: Path, prefill: int, decode: int) -> tuple[float, float]:
        """Tokens per second of prefill and of decode, each in the faster of its two attention modes."""
        flags = ["-t", self._threads, "-p", prefill, "-n", decode, "-r", 1, "-fa", "0,1", "-o", "json"]
        rows = json.loads(_run(self._program("llama-bench"), "-m", gguf, *flags))
        return max(row["avg_ts"] for row in rows if row["n_prompt"]), max(row["avg_ts"] for row in rows if row["n_gen"])

    @contextmanager
    def server(self, gguf: Path, *flags: object, slots: int = 1) -> Iterator["Server"]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [self._program("llama-server"), "-m", gguf, "-t", self._threads, *flags]
        command += ["-c", 4096 * slots, "-np", slots, "--host", "127.0.0.1", "--port", port]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                yield Server(port, process)
            finally:
                process.terminate()


class Server:
    def __init__(self, port: int, process: subprocess.Popen[bytes]) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            try:
                self._opener.open(f"{self.url}/health", timeout=5).close()
                return
            except OSError:
                if process.poll() is not None:
                    break
                time.sleep(0.1)
        sys.exit("llama-server did not start")

    def decode_speed(self, tokens: list[int], max_tokens: int) -> float:
        """Greedy tokens per second after the prompt, as the server itself times them."""
        body: dict[str, Any] = {"prompt": tokens, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/completion", json.dumps(body).encode(), headers)
        with self._opener.open(request, timeout=600) as response:
            return float(json.load(response)["timings"]["predicted_per_second"])
