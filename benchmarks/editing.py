"""Editing a given text, without trained heads: our lookup and draft model beside those of llama.cpp."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.llama_cpp import LlamaCpp
from gorgon import Engine
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.support.host import available_cores

DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 128
TASKS = [
    "Fix the spelling mistakes in this text and give the whole text back.\n\n"
    "The ferry leaves the harbor at seven every morning, and it usualy reaches the island before nine. Passengers who "
    "bring a bicycle must buy a seperate ticket at the office. In winter the timetable changes, becuase the sea is "
    "often too rough after noon. The crew will anounce any delay over the loudspeakers, and hot drinks are sold on the "
    "lower deck.",
    "Rename the variable total to amount in this code and give the whole code back.\n\n"
    "def invoice(items, tax_rate):\n    total = 0\n    for item in items:\n        if item.quantity > 0:\n"
    "            total += item.price * item.quantity\n    if total > 100:\n        total -= discount(total)\n"
    "    tax = total * tax_rate\n    return round(total + tax, 2)",
    "Change the day from Monday to Thursday in this notice and give the whole notice back.\n\n"
    "The library will be closed on Monday while the heating is repaired. Books that are due on Monday may be returned "
    "the next day without a fine. The reading group will meet in the town hall instead, at the usual time of six "
    "o'clock. We apologise for the trouble, and thank you for your patience.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source tree; fetched and built if left out")
    arguments = parser.parse_args()
    peer = LlamaCpp(arguments.llama_cpp, available_cores())
    gguf, draft_gguf = peer.gguf(DEFAULT_MODEL, "q8"), peer.gguf(DRAFT_MODEL, "q8")
    with ExitStack() as stack:
        plain = stack.enter_context(Engine(DEFAULT_MODEL, "q8", "off"))

        def ours(engine: Engine) -> Callable[[list[int]], float]:
            stack.enter_context(engine).generate("Warm up", max_tokens=4)
            return lambda tokens: engine.generate(tokens, max_tokens=MAX_TOKENS).tokens_per_second

        def theirs(*flags: object) -> Callable[[list[int]], float]:
            server = stack.enter_context(peer.server(gguf, *flags))
            return lambda tokens: server.decode_speed(tokens, MAX_TOKENS)

        runners = {
            "Gorgon plain": ours(plain),
            "Gorgon lookup": ours(Engine(DEFAULT_MODEL, "q8", "lookup")),
            "Gorgon draft model": ours(Engine(DEFAULT_MODEL, "q8", "model", DRAFT_MODEL)),
            "llama.cpp plain": theirs(),
            "llama.cpp ngram-simple": theirs("--spec-type", "ngram-simple"),
            "llama.cpp ngram-mod": theirs("--spec-type", "ngram-mod"),
            "llama.cpp draft model": theirs("--spec-type", "draft-simple", "-md", draft_gguf),
        }
        # Each task runs once, since a drafter that remembers earlier requests would replay its answer.
        prompts = [plain.tokenizer.encode_chat([{"role": "user", "content": task}]) for task in TASKS]
        rounds = [{name: run(tokens) for name, run in runners.items()} for tokens in prompts]
    for name in runners:
        ratios = [speeds[name] / speeds[f"{name.split()[0]} plain"] for speeds in rounds]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{name:24} {median(speeds[name] for speeds in rounds):6.1f}/s  {median(ratios):.2f}x plain ({each})")


if __name__ == "__main__":
    main()
