"""Both engines on the same GGUF files: speed, size and quality, and what a first load of one costs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gguf import GGUFReader

from benchmarks.alternating import VERSUS, versus_decode, versus_prefill
from benchmarks.page import Table
from benchmarks.quality import CHUNK, CHUNKS, articles, logits
from benchmarks.settings import Settings
from benchmarks.start_up import chat
from gorgon.evaluation.agreement import Agreement
from gorgon.formats.manifest import WEIGHT_FILES

TYPES = ("Q4_K_M", "Q4_0", "Q8_0", "IQ4_XS")
_SPARE_BYTES = 500e6  # that a conversion may use beyond its output and two of its largest tensor


def _model(settings: Settings) -> str:
    """The large one, since the rows of a small one are too short for K-quants."""
    return settings.models[0]


def speed(settings: Settings) -> Iterator[Table]:
    model = _model(settings)
    rows = []
    for kind in TYPES:
        gguf = settings.peer.gguf(model, kind)
        with settings.engine(str(gguf), "auto") as engine:
            # Decoding follows the memory's bandwidth, which drifts the most.
            rows.append(versus_decode(settings, engine, gguf, settings.rounds(15)).row("decode", model, kind))
            rows.append(versus_prefill(settings, engine, gguf, settings.rounds(3)).row("prefill", model, kind))
        yield Table("gguf", VERSUS, rows)


def quality(settings: Settings) -> Iterator[Table]:
    model = _model(settings)
    text = articles(settings)
    reference, _ = logits(settings, str(settings.peer.gguf(model, "f16")), "auto", text)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "text.txt"
        file.write_text(text, encoding="utf-8")
        for kind, gguf, their_kl, _ in settings.peer.divergences(model, TYPES, file, CHUNKS, CHUNK):
            ours, size = logits(settings, str(gguf), "auto", text)
            kl = Agreement.between(ours, reference).mean_kl
            file_size = gguf.stat().st_size
            sizes = [f"{file_size / 1e6:,.0f} MB", f"{size / file_size:.3f}x"]
            rows.append([kind, *sizes, f"{kl:.5f}", f"{their_kl:.5f}", f"{kl / their_kl:.2f}x"])
    yield Table("gguf-quality", ("file", "size", "our weights", "Gorgon's KL", "llama.cpp's KL", "ratio"), rows)


def load(settings: Settings) -> Iterator[Table]:
    gguf = settings.peer.gguf(_model(settings), TYPES[0])
    flags = [str(gguf), "--threads", str(settings.threads)]
    with tempfile.TemporaryDirectory() as home:
        first, _ = chat(home, flags)
        cached, _ = chat(home, flags)
        seconds, peak, output = _conversion(gguf, Path(home) / "bundle")
    largest = max(tensor.n_bytes for tensor in GGUFReader(gguf).tensors)
    times = [f"{first:.1f} s", f"{cached:.2f} s", f"{seconds:.1f} s"]
    memory = [f"{size / 1e6:,.0f} MB" for size in (peak, output + 2 * largest + _SPARE_BYTES)]
    columns = ("file", "first load", "cached load", "`gorgon convert`", "its peak memory", "its allowance")
    yield Table("gguf-load", columns, [[TYPES[0], *times, *memory]])


def _conversion(gguf: Path, bundle: Path) -> tuple[float, int, int]:
    """Returns the seconds and the peak memory of `gorgon convert`, and the size of the weights that it writes."""
    gorgon = [sys.executable, "-m", "gorgon"]
    subprocess.run([*gorgon, "compile", gguf, "-o", bundle, "--library-only", "--draft", "none"], check=True)
    began = time.perf_counter()
    process = subprocess.Popen([*gorgon, "convert", gguf, "-o", bundle], env={**os.environ, "GORGON_WARM_SECONDS": "0"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("gorgon convert failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, peak, (bundle / WEIGHT_FILES["target"]).stat().st_size
