"""Drafting without weights: what followed the same tokens earlier in the prompt or the answer."""

from tvm import tirx

from gorgon.formats.state import Node
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr
from gorgon.tir_kernels.dsl.vector import equal

LONGEST_MATCH = 16
WINDOW = 16384  # tokens searched, which bounds the cost in a long context


def continuation(k: Builder, history: Array, length: Expr, nodes: Array, node: Expr) -> tuple[Expr, Expr]:
    """The token after the longest, then latest, earlier occurrence of the text ending in `node`; and that length."""
    suffix = k.scratch("int32", LONGEST_MATCH)  # newest first
    ancestor, position = k.register(node), k.register(length - 1)
    with k.loop(LONGEST_MATCH) as index:
        with k.when(ancestor.value > 0):
            suffix[index] = nodes[ancestor.value, Node.TOKEN]
            ancestor.value = nodes[ancestor.value, Node.PARENT]
        with k.otherwise():
            suffix[index] = tirx.if_then_else(position.value >= 0, history[position.value], -1)
            position.value = position.value - 1

    found, best, end = k.register(0), k.register(0), k.register(length - 2 - k.member)
    newest, oldest = k.let(suffix[0]), k.let(tirx.max(length - WINDOW, 0))
    with k.repeat_while(tirx.all(end.live >= oldest, best.live < LONGEST_MATCH)):
        at = end.value
        with k.when(equal(history[at], newest)):
            matched, most = k.register(1), k.let(tirx.min(at + 1, LONGEST_MATCH))
            same = equal(history[at - matched.live], suffix[matched.live])
            with k.repeat_while(tirx.if_then_else(matched.live < most, same, False)):
                matched.value = matched.value + 1
            with k.when(matched.value > best.value):
                found.value, best.value = at, matched.value
        end.value = at - k.team
    back, longest = k.first_best(length - found.value, best.value)
    return k.let(tirx.if_then_else(longest > 0, history[length - back + 1], -1)), longest
