"""The prompts and sampling options that drafters are tested with."""

from tests.support import tiny

GREEDY = {"max_tokens": 24, "ignore_eos": True, "temperature": 0}
SEEDED = {**GREEDY, "temperature": 0.9, "seed": 5}
# A drafter shares the target's sampling noise, so at this heat even a random one is often right.
HOT = {**GREEDY, "temperature": 2.5, "seed": 7}
# The answer to the second crosses a page, and the third takes two prefill chunks.
PROMPTS = [tiny.prompt(1, 11), tiny.prompt(55, 12), tiny.prompt(300, 13)]
