"""The logits of the chosen centroids' tokens."""

from gorgon.formats.weights import PANEL
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.ops.centroids import CentroidLogits


def centroid_logits(k: GpuBuilder, op: CentroidLogits) -> None:
    """A thread takes one token of one row. A warp's tokens are a panel's, so its loads coalesce."""
    decoder = k.decoder(op.format)
    x = k.operand("x")
    chosen = k.operand("chosen")
    weight = decoder.declare("weight", op.entries, op.width)
    vocabulary = k.operand("vocabulary")
    logits = k.operand("logits")
    tokens = k.operand("tokens")
    with k.thread_for_each("rows", op.candidates) as (row, column):
        entry = k.let(chosen[row, column // op.size] * op.size + column % op.size)
        panel = weight.view(entry // PANEL)
        output = k.let(entry % PANEL)
        total = k.register(0.0, "float32")
        with k.loop(op.width) as index:
            total.value = fma(decoder.weight(panel, output, index), x[row, index], total.value)
        logits[row, column] = total.value
        tokens[row, column] = vocabulary[entry]
