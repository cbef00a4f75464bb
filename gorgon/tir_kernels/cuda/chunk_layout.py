"""How long chains are cut into chunks, and what the first launch of the chunked scan leaves for the second."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from tvm import tirx

from gorgon.tir_kernels.cuda.split_products import SplitMatrix
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.linear_recurrence import LinearRule, key_heads
from gorgon.tir_kernels.ops.rules import DeltaRule

CHUNK = WARP  # tokens, so that a lane can take each
# A chain of up to this many rows gains too little from chunks, and the buckets up to it are spared their launches.
SHORT_CHAIN = 128


class Factor(IntEnum):
    """The numbers that each token of a chunk has for each head. All hold the inverses of their rows' scales."""

    DECAY = 0  # since the chunk began
    QUERY = 1  # multiplies query @ S
    MIXING = 2  # and the token's row of the mixing matrix
    WRITING = 3  # and what it adds to the state
    RECALL = 4  # and key @ S


def slot_count(rows: int) -> int:
    """Returns the number of places in the workspace that the chunks of that many rows may take."""
    return (rows - 1) // CHUNK + (rows - 1) // SHORT_CHAIN + 1


class Chain:
    """The chain of one batch entry."""

    def __init__(self, k: GpuBuilder, entry: Expr) -> None:
        self.length = k.let(k.state.batch_chain[entry])
        self.first_row = k.let(k.state.root_row[entry] + 1 - self.length)
        self.chunks = k.let(tirx.truncdiv(self.length + (CHUNK - 1), CHUNK))
        self.rank = k.let(tirx.truncdiv(self.first_row, SHORT_CHAIN))  # no two long chains have the same
        self.first_slot = k.let(tirx.truncdiv(self.first_row, CHUNK) + self.rank)  # leaves room for a last, short chunk


@contextmanager
def each_long_chain(k: GpuBuilder, sequences: Expr) -> Iterator[tuple[Expr, Chain]]:
    """Waits for the launch's inputs, and loops over the entries with long chains.

    A large batch of drafts has as many rows as a prompt. Its launches find nothing here, and do so before they wait.
    """
    entry = k.register(_last_long_chain(k, sequences))
    k.await_inputs()
    with k.repeat_while(entry.live >= 0):
        yield entry.value, Chain(k, entry.value)
        entry.value = _last_long_chain(k, entry.value)


def _last_long_chain(k: GpuBuilder, stop: Expr) -> Expr:
    """Returns the last entry before `stop` whose chain is long, or -1."""
    found = k.register(-1)
    for first in range(0, k.capacity.sequences, WARP):
        entry = k.let(k.lane + first)
        length = tirx.if_then_else(entry < stop, k.state.batch_chain[entry], 0)
        found.value = select(length > SHORT_CHAIN, entry, found.value)
    return k.warp_reduce(found.value, tirx.max)


class KeyPart:
    """What the heads that share a key have in common in one chunk."""

    def __init__(self, k: GpuBuilder, rule: LinearRule, words: Array) -> None:
        self.words = words
        self.keys = SplitMatrix(k, words, CHUNK, rule.d_state)
        self.queries = SplitMatrix(k, words.view(self.size(rule) // 2, shape=(1,)), CHUNK, rule.d_state)

    @staticmethod
    def size(rule: LinearRule) -> int:
        return 2 * SplitMatrix.size(CHUNK, rule.d_state)


class HeadPart:
    """What one head has of its own in one chunk. Only the delta rule has room for `writing`."""

    def __init__(self, k: GpuBuilder, words: Array) -> None:
        start = len(Factor) * CHUNK
        self.words = words
        self.factors = words.reshape(len(Factor), CHUNK)  # the bits of floats
        self.mixing = SplitMatrix(k, words.view(start, shape=(1,)), CHUNK, CHUNK)
        self.writing = SplitMatrix(k, words.view(start + SplitMatrix.size(CHUNK, CHUNK), shape=(1,)), CHUNK, CHUNK)

    @staticmethod
    def size(rule: LinearRule) -> int:
        return len(Factor) * CHUNK + (2 if isinstance(rule, DeltaRule) else 1) * SplitMatrix.size(CHUNK, CHUNK)


class ChunkWorkspace:
    def __init__(self, k: GpuBuilder, rule: LinearRule) -> None:
        slots = slot_count(k.capacity.rows)
        self.key_parts = k.workspace("key_parts", "int32", slots, key_heads(rule), KeyPart.size(rule))
        self.head_parts = k.workspace("head_parts", "int32", slots, rule.heads, HeadPart.size(rule))
