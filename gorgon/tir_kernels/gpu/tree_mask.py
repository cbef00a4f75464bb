"""The tree mask of attention, as one bit for each of 64 consecutive cells.

A row sees a range of the committed text, and its ancestors in the draft tree. Those lie within 64 cells of the text's
end, so they make one word.
"""

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, cast, equal

_BITS = 64
_NONE = tirx.const(0, "uint64")
_ONE = tirx.const(1, "uint64")
_ALL = tirx.const(2**_BITS - 1, "uint64")


class TreeMask:
    """The cells that one row sees. All lie from `first` to `last`, both included."""

    def __init__(self, k: Builder, place: Array, window: int) -> None:
        self._k = k
        self._text_end = k.let(place[Place.SHARED])
        position = k.let(place[Place.POSITION])
        self.first = k.let(tirx.max(position - (window - 1), 0) if window else tirx.const(0, "int32"))
        self.last = k.let(tirx.max(position, place[Place.CELL]))
        path = k.register(0, "uint64")  # bit i stands for cell i after the text
        with k.loop(tirx.max(self.first - self._text_end, 0), position + 1 - self._text_end) as depth:
            path.value = path.value | (_ONE << cast(place[Place.PATH + depth] - self._text_end, "uint64"))
        self._path = path.value

    def may_hide(self, start: Expr, cells: int) -> Expr:
        """Returns whether that many cells from `start` on reach out of the text that the row sees."""
        return tirx.any(start < self.first, start + cells > self._text_end)

    def bits_from(self, start: Expr) -> Expr:
        """Returns a uint64 whose bit i is set if the row sees cell `start + i`."""
        k = self._k
        text_cells = k.let(self._text_end - start)  # negative if the text ends before `start`
        distance = cast(tirx.min(tirx.max(text_cells, 0 - text_cells), _BITS - 1), "uint64")
        path = tirx.Select(text_cells >= 0, self._path << distance, self._path >> distance)
        path = tirx.Select(tirx.all(text_cells > -_BITS, text_cells < _BITS), path, _NONE)
        text = _low_bits(text_cells) & ~_low_bits(k.let(self.first - start))
        return k.let(text | path)


def is_hidden(mask: Expr, bit: int) -> Expr:
    return equal(mask & tirx.const(1 << bit, "uint64"), _NONE)


def _low_bits(count: Expr) -> Expr:
    """Returns a word whose lowest `count` bits are set, for any count."""
    some = (_ONE << cast(tirx.min(tirx.max(count, 0), _BITS - 1), "uint64")) - _ONE
    return tirx.Select(count > _BITS - 1, _ALL, some)
