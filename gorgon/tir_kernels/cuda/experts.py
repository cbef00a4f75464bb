"""The grouped GEMMs of a mixture of experts, between the dispatch and the combination of `gpu.experts`."""

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.epilogue import Epilogue
from gorgon.tir_kernels.cuda.gemm import BlockGemm
from gorgon.tir_kernels.cuda.gemm_stages import BlockRows
from gorgon.tir_kernels.cuda.tiling import Tiling, Tilings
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
    _grouped_gemm(k, op, "gate_up", op.format, (op.up_outputs, op.hidden), inputs, unpacked, op.activation)
    experts.pack_slots(k, op, unpacked, activations)


def down(k: CudaBuilder, op: ExpertMatmul) -> None:
    """partials [slots, hidden] = activations [slots, width] @ down[the slot's expert].T."""
    activations = experts.declare_packed_slots(k, op, "activations", op.width)
    partials = experts.declare_partials(k, op, output=True)
    _grouped_gemm(k, op, "down", op.down_format, (op.hidden, op.width), activations, partials, activation=None)


def _grouped_gemm(
    k: CudaBuilder,
    op: ExpertMatmul,
    weight_name: str,
    format: WeightFormat,
    matrix_shape: tuple[int, int],
    tiles: Array,
    result: Array,
    activation: Activation | None,
) -> None:
    """Block (x, y) multiplies run y by some panels of its expert. The grid has room for the most runs there can be.

    The runs are known before the last launch ends, so the weights are fetched beside it.
    """
    outputs, inputs = matrix_shape
    pairs = k.scalar("rows") * op.top_k
    chosen = k.operand("chosen").reshape(pairs)
    run_count, runs = experts.declare_runs(k, op)
    decoder = k.decoder(format)
    weights = decoder.declare(weight_name, outputs, inputs, stack=(op.experts,))
    tilings = Tilings(k.limits, decoder.slab_words, outputs, inputs, matrices=op.top_k)
    biases = k.operand(f"{weight_name}_bias").reshape(op.experts, tilings.panels, PANEL) if op.biased else None

    def launch(run_length: int, tiling: Tiling) -> None:
        def grid(rows: int) -> Grid | None:
            if experts.run_length(op, rows) != run_length:
                return None
            return Grid(ceil_div(tilings.panels, tiling.panels), experts.max_runs(op, rows))

        is_sorted = run_length > 1
        with k.launch(["rows"], grid, tiling.threads, starts_early=True, resident_blocks=tiling.resident_blocks):
            run = k.block_y
            with k.when(run < (run_count[0] if is_sorted else pairs)):
                sole_pair = [chosen[run], run * TILE, constant(1, "int32")]
                fields = [runs[run, field] for field in experts.RunField] if is_sorted else sole_pair
                expert, first_slot, slot_count = (k.let(field) for field in fields)
                end_slot = k.let(first_slot + slot_count)
                gemm = BlockGemm(k, tiling, decoder, weights.view(expert), k.block_x * tiling.panels)
                gemm.run(BlockRows(tiles, first_slot, end_slot))
                epilogue = Epilogue(k, result, gemm.panel, activation, biases and biases.view(expert))
                for tile, sums in gemm.results():
                    epilogue.store(sums, gemm.scales(tile), first_slot + tile * TILE, end_slot)

    launch(1, tilings.sliced(TILE))
    launch(experts.SHORT_RUN, tilings.sliced(experts.SHORT_RUN))
    launch(experts.LONG_RUN, tilings.tall(experts.LONG_RUN))
