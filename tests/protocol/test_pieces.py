"""Long responses in pieces, against Python's own JSON."""

import json

from gorgon.protocol.answer import LogprobTable
from gorgon.protocol.pieces import LazyList, json_pieces
from gorgon.runtime.results import TokenLogprobs


def test_pieces_join_up_to_the_whole_and_none_is_long():
    def document(listed, iterated):
        choices = ({'a "key"': listed(lambda number: {"é": [number]}, range(count))} for count in (0, 1, 32, 33, 5000))
        return {"choices": iterated(choices), "none": iterated([]), "empty": {}, "inner": [listed(str, range(3))]}

    pieces = list(json_pieces(document(LazyList, iter)))
    assert json.loads(b"".join(pieces)) == document(lambda *arguments: list(map(*arguments)), list)
    assert max(map(len, pieces)) < 1000


def test_a_table_gives_back_its_rows():
    rows = [TokenLogprobs(token, -token / 4, ((7, -0.5), (token, -float("inf")))) for token in range(5)]
    table = LogprobTable()
    table.extend(rows[:2])
    table.extend(rows[2:])
    assert [TokenLogprobs(row.token_id, row.logprob, tuple(row.top)) for row in table.rows()[1:]] == rows[1:]
