"""A GEMM's epilogue: result = activation(sums * the row's scale + bias), from the registers of one warp."""

from collections.abc import Sequence

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import LANE_OUTPUTS
from gorgon.tir_kernels.cuda.gemm import LANE_ROWS, TileSums
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Number, select
from gorgon.tir_kernels.dsl.maths import activate
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import fast_silu
from gorgon.tir_kernels.gpu.vectors import store_vector, unpack_vector
from gorgon.tir_kernels.ops.activations import Activation, is_gated


class Epilogue:
    """Finishes the sums of one panel. Making one loads its biases, from `biases` [panel][output] if there are any."""

    def __init__(
        self, k: CudaBuilder, result: Array, panel: Expr, activation: Activation | None, biases: Array | None = None
    ) -> None:
        self._k = k
        self._result = result
        self._panel = panel
        self._activation = activation
        self._biases: Sequence[Number] = [0.0] * LANE_OUTPUTS
        if biases:
            existing_panel = tirx.min(panel, biases.extent() - 1)
            self._biases = unpack_vector(k, biases.load((existing_panel, k.lane & ~3), LANE_OUTPUTS))

    def store(self, sums: TileSums, scales: list[Expr], first_row: Expr, end_row: Expr) -> None:
        """Writes the tile that starts at `first_row`, without the rows from `end_row` on."""
        k = self._k
        g = k.let(k.lane >> 2)
        row = k.let(first_row + (k.lane & 3) * LANE_ROWS)
        with k.when(first_row < end_row):
            scaled = []
            for row_sums, scale in zip(sums, scales, strict=True):
                values = [k.let(total * scale + bias) for total, bias in zip(row_sums, self._biases, strict=True)]
                scaled.append(values)
            if is_gated(self._activation):
                gated = self._gate(scaled, has_gates=k.let(g < 4))
                column = self._panel * (PANEL // 2) + (g & 3) * LANE_OUTPUTS
                self._store_row(k.let(row + (g >> 2)), end_row, column, gated)
            else:
                activated = [[k.let(self._activate(value)) for value in values] for values in scaled]
                for index, values in enumerate(activated):
                    self._store_row(row + index, end_row, self._panel * PANEL + g * LANE_OUTPUTS, values)

    def _gate(self, scaled: TileSums, has_gates: Expr) -> list[Expr]:
        """The first half of the lanes has the gates of two rows, and the second half their up outputs.

        After one exchange the first half has both for the first row, and the second half both for the second.
        """
        k = self._k
        products = []
        for first, second in zip(*scaled, strict=True):
            received = k.shuffle_xor(k.let(select(has_gates, second, first)), WARP // 2)
            gate = select(has_gates, first, received)
            product = k.let(self._activate(gate, up=select(has_gates, received, second)))
            products.append(product)
        return products

    def _activate(self, x: Expr, up: Expr | None = None) -> Expr:
        if self._activation in ("silu", "swiglu"):
            return fast_silu(self._k, x) if up is None else fast_silu(self._k, x) * up
        return activate(self._k, self._activation, x, up) if self._activation else x

    def _store_row(self, row: Expr, end_row: Expr, column: Expr, values: list[Expr]) -> None:
        with self._k.when(row < end_row):
            store_vector(self._k, self._result.view(row), column, values)
