"""Plain decode and prefill against llama.cpp, alternating, and what a 4-row step costs."""

import argparse
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.llama_cpp import FORMATS, LlamaCpp
from gorgon import Engine
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.compiler.toolchain import find_c_compiler
from gorgon.host import available_cores
from gorgon.runtime.library import tensor_bytes

PREFILL, DECODE = 512, 64


def read_bandwidth(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "bandwidth", Path(__file__).with_name("bandwidth.c")
        subprocess.run([*find_c_compiler(), "-O2", "-pthread", source, "-o", program], check=True)
        return float(subprocess.run([program, str(threads)], capture_output=True, check=True).stdout)


def speeds(engine: Engine) -> tuple[float, float]:
    # Fresh random tokens, as llama-bench has, so that the prefix cache never helps.
    prompt = [random.randrange(100, engine.tokenizer.size) for _ in range(PREFILL)]
    prefill = PREFILL / engine.generate(prompt, max_tokens=1).prefill_seconds
    return prefill, engine.generate(prompt[:1], max_tokens=DECODE + 1, ignore_eos=True).tokens_per_second


def step_seconds(engine: Engine) -> float:
    output = engine.generate("Once upon a time", max_tokens=32, ignore_eos=True)
    return output.decode_seconds / output.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source tree; fetched and built if left out")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    peer = LlamaCpp(arguments.llama_cpp, threads)
    for quantization, peer_format in FORMATS.items():
        gguf = peer.gguf(model, quantization)
        with Engine(model, quantization, "off", threads=threads) as engine:
            speeds(engine)
            rounds = [(speeds(engine), peer.bench(gguf, PREFILL, DECODE)) for _ in range(arguments.rounds)]
            bandwidth = read_bandwidth(threads)
            size = sum(tensor_bytes(spec) for spec in engine.manifest.tensors if spec.role == "weight")
            print(f"{quantization} ({size / 1e6:.0f} MB) against {peer_format} ({gguf.stat().st_size / 1e6:.0f} MB)")
            for index, name in enumerate((f"prefill {PREFILL}", f"decode {DECODE}")):
                ours, theirs = (median(pair[side][index] for pair in rounds) for side in (0, 1))
                ratio = median(mine[index] / other[index] for mine, other in rounds)
                print(f"  {name:12} Gorgon {ours:6.1f}/s   llama.cpp {theirs:6.1f}/s   median ratio {ratio:.2f}x")
            shares = ours * size / bandwidth, theirs * gguf.stat().st_size / bandwidth
            print(f"  decode reads {shares[0]:.0%} (llama.cpp {shares[1]:.0%}) of {bandwidth / 1e9:.1f} GB/s")
            for drafter in ("medusa", "auto") if model == DEFAULT_MODEL else ("auto",):
                with Engine(model, quantization, drafter, draft_rows=4, threads=threads) as tree:
                    step_seconds(tree)
                    cost = median(step_seconds(tree) / step_seconds(engine) for _ in range(arguments.rounds))
                print(f"  a 4-row step with {drafter} drafting costs {cost:.2f}x a 1-row step", flush=True)


if __name__ == "__main__":
    main()
