"""Seeded texts and chats that reach the corners of tokenizers and chat templates."""

import random
from collections.abc import Iterator, Sequence
from itertools import product

_PASSAGES = (
    "The quick brown fox didn't jump; they'll say it's 1,234,567.89 km (or 42%)!",
    "I'M SURE YOU'RE RIGHT, camelCaseName and HTTPServer2Go; \u017fhe'\u017f here",
    "def main():\n\tif x >= 10:\r\n        return {'a': [1, 2]}  # done\n\n\n",
    "Ünïcödé, e\u0301a\u0323\u0302, \u212b\u0958\u0344; Привет, мир! Ελλάδα. مرحبا ١٢٣ नमस्ते สวัสดี",
    "你好\uff0c世界。こんにちは カタカナ 한국어 \u1112\u1161\u11ab ½ Ⅷ ²",
    "👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f \ufffd\ufeff\U0010fffd",
    "<think>\nLet me see.\n</think>\n\nYes.",
    "<tool_response>4</tool_response>",
)
_FRAGMENTS = (
    *(" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\x00", "\x1c", "\x85", "\xa0", "\u2003", "\u3000", "▁"),
    *("'s", "'T", "'ll", "'Re", "a", "Z", "the", "_", "7", "2024", ".", "?!", "/", "<", "|>", "<0x41>", "Ġ"),
)
_BLOCKS = (
    *((0, 0x80), (0x80, 0x300), (0x300, 0x370), (0x370, 0x1100), (0x1100, 0x1200), (0x1200, 0x3400)),
    *((0x3400, 0xD800), (0xE000, 0x10000), (0x10000, 0x20000), (0x20000, 0x110000)),
)
_ROLES = ("system", "user", "assistant")


def texts(count: int, added_tokens: Sequence[str], seed: int = 0) -> list[str]:
    generator = random.Random(seed)
    return ["", *_PASSAGES, *(_random_text(generator, added_tokens) for _ in range(count))]


def chats(count: int, added_tokens: Sequence[str], seed: int = 0) -> Iterator[list[dict[str, str]]]:
    """Yields every order of up to three roles, then `count` chats that mostly alternate."""
    for length in (1, 2, 3):
        for order in product(_ROLES, repeat=length):
            yield [{"role": role, "content": f"Message {index}."} for index, role in enumerate(order)]
    generator = random.Random(seed)
    for _ in range(count):
        roles = ["system"] * generator.randrange(2) + ["user", "assistant"] * generator.randrange(4) + ["user"]
        if generator.random() < 0.2:
            roles.insert(generator.randint(0, len(roles)), generator.choice(_ROLES))
        tokens = added_tokens if generator.random() < 0.5 else ()
        yield [{"role": role, "content": _random_content(generator, tokens)} for role in roles]


def _random_content(generator: random.Random, added_tokens: Sequence[str]) -> str:
    return generator.choice(_PASSAGES) if generator.random() < 0.3 else _random_text(generator, added_tokens)


def _random_text(generator: random.Random, added_tokens: Sequence[str]) -> str:
    parts = []
    for _ in range(generator.randrange(14)):
        kind = generator.random()
        if kind < 0.15 and added_tokens:
            parts.append(generator.choice(added_tokens))
        elif kind < 0.55:
            parts.append(generator.choice(_FRAGMENTS))
        elif kind < 0.7:
            passage = generator.choice(_PASSAGES)
            start = generator.randrange(len(passage))
            parts.append(passage[start : start + generator.randint(1, 20)])
        else:
            block = generator.choice(_BLOCKS)
            parts += (chr(generator.randrange(*block)) for _ in range(generator.randint(1, 4)))
    return "".join(parts)
