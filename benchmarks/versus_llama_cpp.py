"""Plain decode and prefill against llama.cpp, alternating, and what a 4-row step costs."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.alternating import DECODE, PREFILL, alternate, peer_flags, speeds
from benchmarks.llama_cpp import FORMATS, LlamaCpp
from gorgon import Engine
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.compiler.backends.cpu.toolchain import find_c_compiler
from gorgon.runtime.scheduling.memory import Footprint


def read_bandwidth(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "bandwidth", Path(__file__).with_name("bandwidth.c")
        subprocess.run([*find_c_compiler(), "-O2", "-pthread", source, "-o", program], check=True)
        return float(subprocess.run([program, str(threads)], capture_output=True, check=True).stdout)


def step_seconds(engine: Engine) -> float:
    output = engine.generate("Once upon a time", max_tokens=32, ignore_eos=True)
    return output.decode_seconds / output.steps


def main() -> None:
    parser = peer_flags(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    peer = LlamaCpp(arguments.llama_cpp, threads)
    for quantization, peer_format in FORMATS.items():
        gguf = peer.gguf(model, quantization)
        with Engine(model, quantization, "off", threads=threads) as engine:
            size = Footprint.of(engine.manifest).weights
            print(f"{quantization} ({size / 1e6:.0f} MB) against {peer_format} ({gguf.stat().st_size / 1e6:.0f} MB)")
            ours, theirs = alternate(
                partial(speeds, engine), partial(peer.bench, gguf, PREFILL, DECODE), arguments.rounds
            )
            bandwidth = read_bandwidth(threads)
            shares = ours * size / bandwidth, theirs * gguf.stat().st_size / bandwidth
            print(f"  decode reads {shares[0]:.0%} (llama.cpp {shares[1]:.0%}) of {bandwidth / 1e9:.1f} GB/s")
            for drafter in ("medusa", "auto") if model == DEFAULT_MODEL else ("auto",):
                with Engine(model, quantization, drafter, draft_rows=4, threads=threads) as tree:
                    step_seconds(tree)
                    cost = median(step_seconds(tree) / step_seconds(engine) for _ in range(arguments.rounds))
                print(f"  a 4-row step with {drafter} drafting costs {cost:.2f}x a 1-row step", flush=True)


if __name__ == "__main__":
    main()
