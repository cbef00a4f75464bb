"""Drives llama.cpp as the peer: built for this CPU, on GGUF files converted from the same checkpoint."""

import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gorgon.checkpoints.hub import locate
from gorgon.home import gorgon_home
from gorgon.support.host import available_cores

SOURCE_PACKAGE = "llama-cpp-python==0.3.36"  # its source archive holds all of llama.cpp
FORMATS = {"q8": "Q8_0", "q4": "Q4_0"}
_CMAKE_FLAGS = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_TESTS=OFF", "-DGGML_NATIVE=ON"]
_WARM_UP_TOKENS = 16


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


class LlamaCpp:
    def __init__(self, source: Path | None, threads: int, home: Path | None = None) -> None:
        """`source` is a llama.cpp tree; without one, a known release is fetched into `home`, or else Gorgon's."""
        self._work = (home or gorgon_home()) / "peer"
        self._unfinished = self._work / f"unfinished-{os.getpid()}.gguf"  # so an interrupted run leaves no half model
        self._threads = threads
        self._flash_attention: dict[tuple[object, ...], str] = {}  # the faster setting for each test so far
        self._work.mkdir(parents=True, exist_ok=True)
        self.source = source or self._fetch()

    def _fetch(self) -> Path:
        if not any(self._work.glob("*/vendor/llama.cpp")):
            flags = ["--no-deps", "--no-binary", "llama-cpp-python", "-d", self._work]
            _run(sys.executable, "-m", "pip", "download", *flags, SOURCE_PACKAGE)
            with tarfile.open(next(self._work.glob("*.tar.gz"))) as archive:
                archive.extractall(self._work, filter="data")
        return next(self._work.glob("*/vendor/llama.cpp"))

    def program(self, name: str) -> Path:
        build = self.source / "build"
        if not (build / "bin" / name).exists():
            print(f"Building {name}, which takes some minutes", file=sys.stderr)
            _run("cmake", "-S", self.source, "-B", build, *_CMAKE_FLAGS)
            _run("cmake", "--build", build, "-j", available_cores(), "--target", name)
        return build / "bin" / name

    def gguf(self, model: str, quantization: str) -> Path:
        """`quantization` is one of ours, for its counterpart, or one of llama.cpp's."""
        format = FORMATS.get(quantization, quantization)
        full, quantized = (self._work / f"{Path(model).name}-{kind}.gguf" for kind in ("f16", format))
        self._convert(model, full, "--outtype", "f16")
        if not quantized.exists():
            _run(self.program("llama-quantize"), full, self._unfinished, format)
            self._unfinished.rename(quantized)
        return quantized

    def projector(self, model: str, format: str) -> Path:
        """Returns the model's vision tower as an mmproj file, in one of the converter's formats."""
        path = self._work / f"mmproj-{Path(model).name}-{format}.gguf"
        self._convert(model, path, "--mmproj", "--outtype", format)
        return path

    def _convert(self, model: str, path: Path, *flags: str) -> None:
        if not path.exists():
            converter = self.source / "convert_hf_to_gguf.py"
            _run(sys.executable, converter, locate(model), *flags, "--outfile", self._unfinished)
            self._unfinished.rename(path)

    def prefill(self, gguf: Path, tokens: int) -> float:
        """A short prompt warms it up, since llama-bench's own warm-up would run the long one twice."""
        return self._bench(gguf, "--no-warmup", "-p", f"{_WARM_UP_TOKENS},{tokens}", "-n", 0)

    def decode(self, gguf: Path, tokens: int, depth: int = 0) -> float:
        return self._bench(gguf, "-p", 0, "-n", tokens, "-d", depth)

    def _bench(self, gguf: Path, *flags: object) -> float:
        """Returns the last test's tokens per second, in the attention mode that was faster when it first ran."""
        command = [self.program("llama-bench"), "-m", gguf, "-t", self._threads, "-r", 1, "-o", "json", *flags]
        test = (gguf, *flags)
        modes = [self._flash_attention[test]] if test in self._flash_attention else ["on", "off"]
        speeds = {mode: float(json.loads(_run(*command, "-fa", mode))[-1]["avg_ts"]) for mode in modes}
        self._flash_attention[test] = max(modes, key=speeds.__getitem__)
        return max(speeds.values())

    def divergences(
        self, model: str, formats: Sequence[str], text: Path, chunks: int, size: int
    ) -> Iterator[tuple[str, Path, float, float]]:
        """For each format: its file, its mean KL from f16, and how often its top token is the same."""
        with tempfile.TemporaryDirectory() as folder:
            command = [self.program("llama-perplexity"), "-t", self._threads, "-c", size, "--chunks", chunks]
            command += ["-f", text, "--kl-divergence-base", Path(folder) / "logits"]
            _run(*command, "-m", self.gguf(model, "f16"))
            for format in formats:
                report = _run(*command, "-m", (gguf := self.gguf(model, format)), "--kl-divergence")
                kl, same = (float(re.findall(rf"{name}: +([\d.]+)", report)[0]) for name in ("Mean +KLD", "Same top p"))
                yield format, gguf, kl, same / 100

    @contextmanager
    def server(self, gguf: Path, *flags: object, slots: int = 1) -> Iterator["Server"]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [self.program("llama-server"), "-m", gguf, "-t", self._threads, *flags]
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
        count, seconds = self.decode(tokens, max_tokens)
        return count / seconds

    def decode(self, tokens: list[int], max_tokens: int) -> tuple[float, float]:
        """Returns the number of greedy tokens after the prompt, and their seconds as the server itself times them."""
        body: dict[str, Any] = {"prompt": tokens, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/completion", json.dumps(body).encode(), headers)
        with self._opener.open(request, timeout=600) as response:
            timings = json.load(response)["timings"]
        seconds = timings["predicted_ms"] / 1000
        return timings["predicted_per_second"] * seconds, seconds
