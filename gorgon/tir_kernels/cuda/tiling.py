"""How a GEMM is cut into the work of blocks, and how many stages of it a block keeps in flight.

The inputs are cut into segments, which depend on the matrix and never on the number of rows. Each segment is summed
from zero, and their sums are added in order. Every tiling does just that, so all give the same bits.
"""

from dataclasses import dataclass, replace

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.gpu.block_row import GROUP
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import GROUP_WORDS, TILE

COMPUTE_BOUND_ROWS = 64  # a block with fewer rows is bound by reading its weights

_WORD_BYTES = 4
_ROWS_PER_PANEL = 16  # a compute-bound block has a panel for every so many rows, so its warps share the rows well
_COMPUTE_BOUND_GROUPS = 2  # in a stage; with more, too few stages would fit
_MOST_GROUPS = 4  # that a warp takes from a stage. A segment is a multiple of it.
_WARPS = 8  # of a memory-bound block, which are enough to keep a multiprocessor busy
# Decoding weights of up to 6 bits takes so many instructions that a lone block of several panels needs twice the warps.
# That gains nothing with q6_halves, whose second row of scales takes a slab past this size.
_NARROW_SLAB_WORDS = 208
# With more than one tile of rows, the stages could fill the shared memory. They leave this much for attention to start.
_SPARED_SHARE = 1 / 3
_REGISTER_TOTALS = 8  # tiles whose totals fit the registers, beside the sums of the segment under way
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
_FEWEST_STAGES = 3  # for a pipeline; wgmma holds one more
_MAX_STAGES = ptx.MAX_PENDING_COPIES + 2  # one is being multiplied, and one being requested


@dataclass(frozen=True)
class Segments:
    count: int
    groups: int  # of inputs in each; those past the matrix's end are zeros


@dataclass(frozen=True)
class Tiling:
    """A block multiplies `rows` rows by `panels` panels, and has one warp for each slice of each panel.

    With a slice for each segment, its warps take the segments side by side (sliced-K). With one slice, a warp takes
    them in turn, or else each has its own block (split-K).
    """

    rows: int
    panels: int
    slices: int
    segments: Segments
    slab_words: int  # of the weights of one panel and one group
    groups: int = 1  # of inputs, that each warp takes from each stage
    stages: int = 0
    wgmma: bool = False
    resident_blocks: int = 1  # that fit one multiprocessor
    least_words: int = 0  # of shared memory that a block takes, whether or not it needs them

    @property
    def threads(self) -> int:
        return self.panels * self.slices * WARP

    @property
    def row_tiles(self) -> int:
        return self.rows // TILE

    @property
    def segment_steps(self) -> int:
        """The number of stages that make one segment."""
        return self.segments.groups // self.groups

    @property
    def slice_words(self) -> int:
        """The size of one slice's weights and rows in a stage."""
        return self.groups * (self.panels * self.slab_words + self.row_tiles * GROUP_WORDS)

    @property
    def keeps_totals(self) -> bool:
        """Whether a warp may take several segments in turn, and so has to keep the total of their sums."""
        return self.rows >= COMPUTE_BOUND_ROWS and self.segments.count > 1

    @property
    def shared_total_tiles(self) -> int:
        """The number of tiles whose totals lie in shared memory."""
        return max(self.row_tiles - _REGISTER_TOTALS, 0) if self.keeps_totals else 0

    @property
    def is_pipelined(self) -> bool:
        return self.stages >= _FEWEST_STAGES + self.wgmma


class Tilings:
    """The tilings of one matrix on one GPU. `matrices` of that shape are multiplied at once, as experts are."""

    def __init__(
        self, architecture: Architecture, slab_words: int, outputs: int, inputs: int, matrices: int = 1
    ) -> None:
        self._architecture = architecture
        self._slab_words = slab_words
        self._matrices = matrices
        # The shared memory of a block that has a multiprocessor to itself, and of one that shares it with another.
        self._whole = architecture.shared_bytes
        self._half = architecture.shared_bytes_per_multiprocessor // 2 - _RESERVED_BYTES
        self.panels = ceil_div(outputs, PANEL)
        # With few rows, each multiprocessor gets one block. If that has few panels, its warps divide their inputs.
        self._block_panels = min(ceil_div(self.panels * matrices, architecture.multiprocessors), _WARPS, self.panels)
        groups = ceil_div(inputs, GROUP)
        is_one_wave = self.panels * matrices <= _WARPS * architecture.multiprocessors
        doubles = slab_words <= _NARROW_SLAB_WORDS and self._block_panels > 1 and is_one_wave
        warps = 2 * _WARPS if doubles else _WARPS
        segment_groups = round_up(ceil_div(groups, warps // self._block_panels), _MOST_GROUPS)
        self.segments = Segments(ceil_div(groups, segment_groups), segment_groups)

    def sliced(self, rows: int) -> Tiling:
        """Returns the tiling for few rows in which a block takes all the inputs."""
        return self._memory_bound(rows, self._block_panels, self.segments.count)

    def split(self, rows: int) -> Tiling:
        """Returns the tiling for few rows in which a block takes one segment, so that more panels share the rows."""
        return self._memory_bound(rows, min(self._block_panels * self.segments.count, self.panels), slices=1)

    def tall(self, rows: int) -> Tiling:
        """Returns the tiling for many rows."""
        tiling = Tiling(rows, rows // _ROWS_PER_PANEL, 1, self.segments, self._slab_words)
        tiling = replace(tiling, wgmma=self._architecture.wgmma)
        rooms = [self._half, self._whole] if rows == COMPUTE_BOUND_ROWS else [self._whole]
        return self._with_stages(tiling, _COMPUTE_BOUND_GROUPS, rooms)

    def _memory_bound(self, rows: int, panels: int, slices: int) -> Tiling:
        tiling = Tiling(rows, panels, slices, self.segments, self._slab_words)
        blocks = ceil_div(self.panels, panels) * self.segments.count // slices
        if self._matrices > 1 or blocks > self._architecture.multiprocessors:
            return self._with_stages(tiling, _MOST_GROUPS, [self._half, self._whole])
        # A launch that starts early finds some multiprocessors busy. Two of its blocks would then share an idle one
        # and take twice as long as the others, unless each takes more than half of the shared memory.
        tiling = replace(tiling, least_words=(self._half + _RESERVED_BYTES) // _WORD_BYTES)
        rooms = [int(self._whole * (1 - _SPARED_SHARE)), self._whole] if rows > TILE else [self._whole]
        return self._with_stages(tiling, _MOST_GROUPS, rooms)

    def _with_stages(self, tiling: Tiling, most_groups: int, rooms: list[int]) -> Tiling:
        """Takes the largest stages of which enough fit, in the first of those amounts of shared memory that has any."""
        totals_bytes = tiling.shared_total_tiles * TILE * tiling.panels * PANEL * _WORD_BYTES
        candidates = []
        for room in rooms:
            for groups in (count for count in (4, 2, 1) if count <= most_groups):
                candidate = replace(tiling, groups=groups, resident_blocks=2 if room <= self._half else 1)
                stage_bytes = tiling.slices * candidate.slice_words * _WORD_BYTES
                candidates.append(replace(candidate, stages=min((room - totals_bytes) // stage_bytes, _MAX_STAGES)))
        best = next((each for each in candidates if each.is_pipelined), candidates[-1])
        steps = best.segment_steps * (best.segments.count if best.keeps_totals else 1)
        return replace(best, stages=min(best.stages, max(steps + 1, _FEWEST_STAGES) + best.wgmma))
