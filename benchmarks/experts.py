"""A mixture of experts against llama.cpp, alternating, and `auto` speculation against plain decoding."""

from functools import partial
from pathlib import Path

from benchmarks.alternating import DECODE, PREFILL, alternate, peer_flags, speeds
from benchmarks.editing import TASKS
from benchmarks.llama_cpp import FORMATS, LlamaCpp
from gorgon import Engine
from gorgon.evaluation.prompts import Prompt, read_prompts
from gorgon.evaluation.speed import compare, render

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> None:
    parser = peer_flags(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", choices=FORMATS, default="q4")
    parser.add_argument("--prompts", type=Path, help="two of each category are used; a few built-in ones if left out")
    arguments = parser.parse_args()
    model, quantization, threads = arguments.model, arguments.quantization, arguments.threads
    peer = LlamaCpp(arguments.llama_cpp, threads)
    gguf = peer.gguf(model, quantization)
    prompts = read_prompts(arguments.prompts, 2) + [Prompt.of_text("editing", task) for task in TASKS]

    with Engine(model, quantization, "off", threads=threads) as plain:
        print(f"{quantization} against {FORMATS[quantization]}")
        alternate(partial(speeds, plain), partial(peer.bench, gguf, PREFILL, DECODE), arguments.rounds)
        with Engine(model, quantization, "auto", threads=threads) as auto:
            [report] = compare(plain, [auto], prompts, {})
    print(f"\nauto against plain decoding\n{render(report)}")


if __name__ == "__main__":
    main()
