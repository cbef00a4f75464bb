"""The time to the first token and the peak memory of `gorgon chat`, on a first load and on cached ones."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.page import Table
from benchmarks.settings import Settings, short_name
from gorgon.checkpoints.hub import locate


def chat(home: str, flags: list[str]) -> tuple[float, int]:
    """Returns the seconds until the first token, and the peak memory in bytes."""
    command = [sys.executable, "-m", "gorgon", "chat", "-p", "Describe a lighthouse.", "--max-tokens", "16", *flags]
    began = time.perf_counter()
    environment = {**os.environ, "GORGON_HOME": home}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    if not (process.stdout and process.stdout.read(1)):
        sys.exit("gorgon chat gave no answer")
    seconds = time.perf_counter() - began
    process.stdout.read()
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak


def tables(settings: Settings) -> Iterator[Table]:
    rows = []
    for model in settings.models:
        locate(model)  # the download is not timed
        flags = [model, "--threads", str(settings.threads)]
        with tempfile.TemporaryDirectory() as home:
            first, _ = chat(home, flags)
            cached, peak = map(median, zip(*(chat(home, flags) for _ in range(settings.rounds(3))), strict=True))
        rows.append([short_name(model), f"{first:.1f} s", f"{cached:.2f} s", f"{peak / 1e6:,.0f} MB"])
    yield Table("load", ("model", "first load", "cached load", "peak memory"), rows)
