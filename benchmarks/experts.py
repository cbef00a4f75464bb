"""A mixture of experts against llama.cpp, alternating, and `auto` speculation against plain decoding."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.editing import TASKS
from benchmarks.llama_cpp import FORMATS, LlamaCpp
from benchmarks.versus_llama_cpp import DECODE, PREFILL, speeds
from gorgon import Engine
from gorgon.evaluation.prompts import Prompt, read_prompts
from gorgon.evaluation.speed import compare, render
from gorgon.host import available_cores

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", choices=FORMATS, default="q4")
    parser.add_argument("--prompts", type=Path, help="two of each category are used; a few built-in ones if left out")
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source tree; fetched and built if left out")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, quantization, threads = arguments.model, arguments.quantization, arguments.threads
    peer = LlamaCpp(arguments.llama_cpp, threads)
    gguf = peer.gguf(model, quantization)
    prompts = read_prompts(arguments.prompts, 2) + [Prompt.of_text("editing", task) for task in TASKS]

    with Engine(model, quantization, "off", threads=threads) as plain:
        speeds(plain)
        rounds = [(speeds(plain), peer.bench(gguf, PREFILL, DECODE)) for _ in range(arguments.rounds)]
        print(f"{quantization} against {FORMATS[quantization]}")
        for index, name in enumerate((f"prefill {PREFILL}", f"decode {DECODE}")):
            ours, theirs = (median(pair[side][index] for pair in rounds) for side in (0, 1))
            ratio = median(mine[index] / other[index] for mine, other in rounds)
            print(f"  {name:12} Gorgon {ours:6.1f}/s   llama.cpp {theirs:6.1f}/s   median ratio {ratio:.2f}x")
        with Engine(model, quantization, "auto", threads=threads) as auto:
            [report] = compare(plain, [auto], prompts, {})
    print(f"\nauto against plain decoding\n{render(report)}")


if __name__ == "__main__":
    main()
