"""A mixture of experts against llama.cpp, and its `auto` speculation against plain decoding."""

from collections.abc import Iterator

from benchmarks.alternating import VERSUS, plain_rows
from benchmarks.editing import TASKS
from benchmarks.page import Table
from benchmarks.settings import Settings
from benchmarks.speculation import ANSWER_TOKENS, GAIN, gain_cells
from gorgon.evaluation.prompts import Prompt, read_prompts
from gorgon.evaluation.speed import compare

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def tables(settings: Settings) -> Iterator[Table]:
    gguf = settings.peer.gguf(MODEL, "q4")
    prompts = read_prompts(None) + [Prompt.of_text("editing", task) for task in TASKS]
    with settings.engine(MODEL, "q4") as plain:
        yield Table("moe", VERSUS, plain_rows(settings, plain, gguf, settings.rounds(3), "Granite MoE"))
        with settings.engine(MODEL, "q4", "auto") as auto:
            [report] = compare(plain, [auto], prompts, {"max_tokens": ANSWER_TOKENS})
    yield Table("moe-speculation", GAIN, [gain_cells(report)])
