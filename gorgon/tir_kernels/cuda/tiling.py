"""How a GEMM is cut into the work of blocks, and how many stages of it a block keeps in flight."""

from dataclasses import dataclass, replace

from gorgon.formats.weights import WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.cuda.decoders import TensorCoreDecoder
from gorgon.tir_kernels.gpu.block_row import GROUP
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import GROUP_WORDS, TILE

COMPUTE_BOUND_ROWS = 64  # a block with fewer rows is bound by reading its weights

_WORD_BYTES = 4
_ROWS_PER_PANEL = 16  # a compute-bound block has a panel for every so many rows, so its warps share the rows well
_COMPUTE_BOUND_GROUPS = 2  # in a stage; with more, too few stages would fit
_MEMORY_BOUND_WARPS = 8  # at most
_INPUTS_PER_SLICE = 4 * GROUP  # a slice much shorter than this is not worth the reduction at its end
_HALF_AN_SM = 113 * 1024  # bytes of shared memory that let two blocks share the largest SMs
_BYTES_IN_FLIGHT = 24 * 1024  # of weights, that a block must have asked for to keep memory busy
_MAX_STAGES = ptx.MAX_PENDING_COPIES + 2  # one is being multiplied, and one being requested


@dataclass(frozen=True)
class Tiling:
    """A block multiplies `rows` rows by `panels` panels, and has one warp for each slice of each panel."""

    rows: int
    panels: int
    slices: int  # of the inputs, which as many warps take in turn (sliced-K)
    groups: int  # of inputs, that each warp takes from each stage
    stages: int
    wgmma: bool

    @property
    def threads(self) -> int:
        return self.panels * self.slices * WARP

    @property
    def row_tiles(self) -> int:
        return self.rows // TILE

    @property
    def step_groups(self) -> int:
        """The groups of inputs in one stage, which is one step of the main loop."""
        return self.slices * self.groups

    def steps(self, inputs: int) -> int:
        return ceil_div(inputs, GROUP * self.step_groups)

    def slice_words(self, slab_words: int) -> int:
        """Returns the size of one slice's weights and rows in a stage."""
        return self.groups * (self.panels * slab_words + self.row_tiles * GROUP_WORDS)


def choose_tiling(
    architecture: Architecture, decoder: TensorCoreDecoder[WeightFormat], rows: int, panels: int, inputs: int
) -> Tiling:
    """Returns the tiling for blocks of that many rows, given how many panels there are to keep the GPU busy."""
    compute_bound = rows >= COMPUTE_BOUND_ROWS
    if compute_bound:
        block_panels = rows // _ROWS_PER_PANEL
        slices = 1
        most_groups = _COMPUTE_BOUND_GROUPS
        one_block_per_sm = rows > COMPUTE_BOUND_ROWS
    else:
        # Two panels share their rows, if those are a large part of what is read and there are blocks to spare.
        block_panels = 2 if rows > 2 * TILE and panels > 2 * architecture.multiprocessors else 1
        slices = min(_MEMORY_BOUND_WARPS // block_panels, 1 << (inputs // _INPUTS_PER_SLICE).bit_length())
        most_groups = decoder.max_slabs_per_stage
        one_block_per_sm = panels <= architecture.multiprocessors
    room = architecture.shared_bytes if one_block_per_sm else min(architecture.shared_bytes, _HALF_AN_SM)

    # The stages are the largest of which enough fit.
    for groups in (count for count in (4, 2, 1) if count <= most_groups):
        tiling = Tiling(rows, block_panels, slices, groups, stages=0, wgmma=architecture.wgmma and compute_bound)
        stage_bytes = slices * tiling.slice_words(decoder.slab_words) * _WORD_BYTES
        stages = min(room // stage_bytes, _MAX_STAGES)
        in_flight = (stages - 1) * block_panels * tiling.step_groups * decoder.slab_words * _WORD_BYTES
        deep_enough = stages > 2 or (not compute_bound and in_flight >= _BYTES_IN_FLIGHT)
        if deep_enough and inputs >= GROUP * tiling.step_groups:
            break
    useful_stages = tiling.steps(inputs) + (2 if tiling.wgmma else 1)
    return replace(tiling, stages=min(stages, useful_stages))
