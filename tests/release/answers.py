"""The requests whose answers are recorded. Run as a module, it prints a GPU bundle's answer as JSON."""

import json
import sys

from gorgon import Engine
from tests.release.support import read_json, runnable_variants

# The predictable model's greedy answer to this hardly repeats itself, and has no near-tie that a GPU could flip.
TEXT = "A river runs down to the sea, and on its way it passes by many towns: 7"
GREEDY = {"max_tokens": 40, "ignore_eos": True}

# Longer than a prefill chunk. Each release's client.c makes the same two requests.
MESSAGES = [{"role": "system", "content": TEXT * 3}, {"role": "user", "content": TEXT}]
SAMPLED = {
    "max_tokens": 48,
    "temperature": 1.5,
    "top_k": 12,
    "top_p": 0.9,
    "min_p": 0.02,
    "seed": 5,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.25,
    "frequency_penalty": 0.125,
    "logit_bias": {40: 4.0, 67: -3.0},
    "stop": ["never said"],
    "ignore_eos": True,
}

# A fixed tree takes the planner out, so that the steps depend only on how well the heads foresee the answer.
FIXED_TREE = {**GREEDY, "heads_top_k": [2, 1, 1]}


def spell(token_ids):
    """Returns token ids as one line, as gorgon-chat prints them."""
    return " ".join(map(str, token_ids))


def answers(engine):
    return {
        "greedy": spell(engine.generate(TEXT, **GREEDY).token_ids),
        "sampled": spell(engine.generate(MESSAGES, **SAMPLED).token_ids),
    }


def recorded_answers(release, name):
    """Returns the answers of a bundle under the variant that it runs on this CPU."""
    return read_json(release / "answers.json")[f"{name} {runnable_variants()[0]}"]


def speculated_answer(engine):
    """Returns the greedy answer of an engine that has answered nothing yet, with what shows that it speculated."""
    output = engine.generate(TEXT, **GREEDY, logprobs=0)
    statistics = engine.statistics()
    return {
        "tokens": spell(output.token_ids),
        "logprobs": [entry.logprob for entry in output.logprobs],
        "steps": output.steps,
        "sources": output.sources,
        "drafted_tokens": statistics.drafted_tokens,
        "accepted_tokens": statistics.accepted_tokens,
    }


def assert_speculated(answer):
    assert answer["steps"] < GREEDY["max_tokens"] - 1  # the prefill yields the first token
    assert answer["drafted_tokens"] >= answer["accepted_tokens"] > 0
    assert "drafter" in answer["sources"]


if __name__ == "__main__":
    with Engine(sys.argv[1], device="cuda") as gpu_engine:
        print(json.dumps(speculated_answer(gpu_engine)))
