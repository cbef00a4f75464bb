"""A custom tool's input, decoded as its JSON arrives."""

import json

import pytest

from gorgon.protocol.responses.output import CustomCallWriter, Events
from gorgon.protocol.responses.tools import Callee

TEXT = 'a "b": \\n\\u0041\n\té😀\x01😀'


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (json.dumps({"input": TEXT}), TEXT),
        (json.dumps({"input": TEXT}, ensure_ascii=False, separators=(",", ":")), TEXT),
        (json.dumps({"input": ""}), ""),
        (r'{"input": "\ud83d\n\ude00\ud83d"}', "?\n??"),
        (r'{"input": "cut \ud83d\ude', "cut "),
    ],
)
def test_any_split_of_the_json_gives_the_same_input(arguments, expected):
    for size in range(1, len(arguments) + 1):
        events = Events(streams=True)
        writer = CustomCallWriter(events, 0, Callee("custom", "edit", None, tool=None))
        for start in range(0, len(arguments), size):
            writer.write(arguments[start : start + size])
        assert writer.close("completed")["input"] == expected
        assert "".join(event.get("delta", "") for event in events.take()) == expected
