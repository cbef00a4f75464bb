"""Chats written in short, in which every text is unlike the others."""

import random

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get",
            "description": "Gets",
            "parameters": {"type": "object", "properties": {"k": {"type": "string", "description": "K"}}},
        },
    }
]
_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "R": "tool"}


def chat(words):
    """Returns the messages for words such as "S1 U1 A1+C1+C2 R1 R2". Each word is its message's text.

    The letters stand for system, developer, user, assistant, call and result. R1 answers C1.
    """
    messages = []
    for word in words.split():
        texts = [part for part in word.split("+") if part[0] != "C"]
        calls = [_call(part) for part in word.split("+") if part[0] == "C"]
        message = {"role": _ROLES.get(word[0], "assistant"), "content": "".join(texts)}
        if calls:
            message["tool_calls"] = calls
        if word[0] == "R":
            message["tool_call_id"] = f"call_{word[1:]}"
        messages.append(message)
    return messages


def texts_of(words):
    return words.replace("+", " ").split()


def random_words(count, seed=0):
    """Yields chats of any turns in any order. Half of the calls get their results."""
    generator = random.Random(seed)
    turns = ["S#", "D#", "U#", "U#", "U#", "A#", "A#", "R#", "C#", "A#+C#", "C# R#", "A#+C# R#", "C#+C#b R#b R#"]
    for _ in range(count):
        chosen = generator.choices(turns, k=generator.randint(1, 7))
        yield " ".join(turn.replace("#b", f"{index}yy").replace("#", f"{index}zz") for index, turn in enumerate(chosen))


def _call(text):
    return {"id": f"call_{text[1:]}", "type": "function", "function": {"name": "get", "arguments": {"k": text}}}
