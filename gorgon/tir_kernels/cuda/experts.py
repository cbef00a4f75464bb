"""The grouped GEMMs of a mixture of experts, between the dispatch and the combination of `gpu.experts`."""

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.epilogue import Epilogue
from gorgon.tir_kernels.cuda.gemm import BlockGemm
from gorgon.tir_kernels.cuda.tiling import choose_tiling
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import constant
from gorgon.tir_kernels.gpu import experts
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.packing import TILE
from gorgon.tir_kernels.ops.activations import Activation
from gorgon.tir_kernels.ops.experts import ExpertMatmul


def up(k: CudaBuilder, op: ExpertMatmul) -> None:
    """activations [slots, width] = activation(inputs [slots, hidden] @ gate_up[the slot's expert].T), packed.

    A row's scale depends on all its columns, which many blocks compute, so the packing takes a launch of its own.
    """
    inputs = experts.declare_packed_slots(k, op, "inputs", op.hidden)
    activations = experts.declare_packed_slots(k, op, "activations", op.width, output=True)
    unpacked = k.workspace("unpacked", "float32", experts.max_slots(k, op), op.width)
    _grouped_gemm(k, op, "gate_up", (2 * op.width, op.hidden), inputs, unpacked, op.activation)
    experts.pack_slots(k, op, unpacked, activations)


def down(k: CudaBuilder, op: ExpertMatmul) -> None:
    """partials [slots, hidden] = activations [slots, width] @ down[the slot's expert].T."""
    activations = experts.declare_packed_slots(k, op, "activations", op.width)
    partials = experts.declare_partials(k, op, output=True)
    _grouped_gemm(k, op, "down", (op.hidden, op.width), activations, partials, activation=None)


def _grouped_gemm(
    k: CudaBuilder,
    op: ExpertMatmul,
    weight_name: str,
    matrix_shape: tuple[int, int],
    tiles: Array,
    result: Array,
    activation: Activation | None,
) -> None:
    """Block (x, y) multiplies run y by some panels of its expert. The grid has room for the most runs there can be."""
    outputs, inputs = matrix_shape
    panels = ceil_div(outputs, PANEL)
    run_count, runs = experts.declare_runs(k, op)
    decoder = k.decoder(op.format)
    weights = decoder.declare(weight_name, outputs, inputs, stack=(op.experts,))

    def launch(run_length: int) -> None:
        tiling = choose_tiling(k.limits, decoder, run_length, panels * op.top_k, inputs)

        def grid(rows: int) -> Grid | None:
            if experts.run_length(op, rows) != run_length:
                return None
            return Grid(ceil_div(panels, tiling.panels), experts.max_runs(op, rows))

        with k.launch(["rows"], grid, tiling.threads), k.when(k.block_y < run_count[0]):
            expert, first_slot, slot_count = (k.let(runs[k.block_y, field]) for field in experts.RunField)
            gemm = BlockGemm(k, tiling, decoder, weights.view(expert), inputs, k.block_x * tiling.panels)
            run_tiles = tiles.view(first_slot >> 3, shape=tiles.shape)
            gemm.run(run_tiles, slot_count, constant(0, "int32"), tiling.steps(inputs), starts_early=False)
            epilogue = Epilogue(k, tiles, result, gemm.panel, activation)
            for tile, sums in gemm.results():
                epilogue.store(sums, first_slot + tile * TILE, first_slot + slot_count)

    launch(experts.SHORT_RUN)
    launch(experts.LONG_RUN)
