"""Prompt lookup (n-gram drafting): what followed the same tokens earlier in the prompt or the answer."""

from tvm import tirx

from gorgon.formats.state import IMAGE_ROW, Node
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, equal
from gorgon.tir_kernels.ops.candidates import LONGEST_MATCH, SEARCHED_TOKENS


def continuation(k: Builder, history: Array, length: Expr, suffix: Array) -> tuple[Expr, Expr]:
    """Finds the longest, and then latest, earlier occurrence of a `suffix` that a token follows, and not an image.

    Returns the token after that occurrence, or -1, and the length of the match. Threads take the ends in turn.
    """
    newest = k.let(suffix[0])
    oldest_end = k.let(tirx.max(length - SEARCHED_TOKENS, 0))
    best_end = k.register(0)
    best_length = k.register(0)
    next_end = k.register(length - 2 - k.thread)
    with k.repeat_while(tirx.all(next_end.live >= oldest_end, best_length.live < LONGEST_MATCH)):
        end = next_end.value
        with k.when(equal(history[end], newest)), k.when(history[end + 1] > IMAGE_ROW):
            matched = k.register(1)
            most = k.let(tirx.min(end + 1, LONGEST_MATCH))
            same = equal(history[end - matched.live], suffix[matched.live])
            with k.repeat_while(tirx.if_then_else(matched.live < most, same, False)):
                matched.value = matched.value + 1
            with k.when(matched.value > best_length.value):
                best_end.value = end
                best_length.value = matched.value
        next_end.value = end - k.thread_count
    distance, longest = k.all_argmax(length - best_end.value, best_length.value)
    return k.let(tirx.if_then_else(longest > 0, history[length - distance + 1], -1)), longest


def suffix_of(k: Builder, history: Array, length: Expr, nodes: Array, node: Index) -> Array:
    """Returns the last tokens of the text that ends in `node`, newest first, and -1 before its start."""
    suffix = k.scratch("int32", LONGEST_MATCH)
    depth = k.let(nodes[node, Node.DEPTH])
    with k.thread_loop(LONGEST_MATCH) as index:
        with k.when(index < depth):
            ancestor = k.register(node)
            with k.loop(index):
                ancestor.value = nodes[ancestor.value, Node.PARENT]
            suffix[index] = nodes[ancestor.value, Node.TOKEN]
        with k.otherwise():
            position = k.let(length - 1 + depth - index)
            suffix[index] = tirx.if_then_else(position >= 0, history[position], -1)
    return suffix
