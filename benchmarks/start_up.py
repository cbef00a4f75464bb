"""The time to the first token and the peak memory of `gorgon chat`, on a first load and on cached ones."""

import os
import subprocess
import sys
import tempfile
import time

from gorgon.checkpoints.hub import locate
from gorgon.cli.chat import DEFAULT_MODEL


def chat(home: str, flags: list[str]) -> str:
    command = [sys.executable, "-m", "gorgon", "chat", "-p", "Describe a lighthouse.", "--max-tokens", "64", *flags]
    began = time.perf_counter()
    environment = {**os.environ, "GORGON_HOME": home}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    if not (process.stdout and process.stdout.read(1)):
        sys.exit("gorgon chat gave no answer")
    seconds = time.perf_counter() - began
    process.stdout.read()
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"first token after {seconds:.2f} s, peak memory {peak / 1e6:.0f} MB"


def main() -> None:
    locate(DEFAULT_MODEL)  # the download is not timed
    with tempfile.TemporaryDirectory() as home:
        for load in ("first", "cached", "cached", "cached"):
            print(f"{load:6} load: {chat(home, sys.argv[1:])}")


if __name__ == "__main__":
    main()
