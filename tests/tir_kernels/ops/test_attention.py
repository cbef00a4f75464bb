from dataclasses import replace

import numpy as np
import pytest

from gorgon.formats.kv import KV_FORMATS
from gorgon.formats.state import PAGE, Capacity, Place
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.attention import CacheShape, CommitKv, GateHeads, PagedAttention, QueryGrowth, RopeAndStore
from gorgon.tir_kernels.ops.linear import Matmul
from gorgon.tir_kernels.ops.rope import RopeTable
from tests.support.numerics import normal
from tests.support.programs import POOL_UNITS
from tests.tir_kernels.ops.cases import Case, Chain, on
from tests.tir_kernels.ops.rounding import FLOAT16_ERROR
from tests.tir_kernels.steps import Entry, accept_last_nodes, lay_out, lineage, random_entries

CAPACITY = Capacity(sequences=3, rows=200, context=256, vocabulary=32)
F16 = KV_FORMATS["f16"]
Q8 = KV_FORMATS["q8"]
LAYERS = 2
LARGEST = 4  # of the values that `on_grid` gives

BATCHES = {  # the slot, the start, the chain and the size of the tree
    "first token": [(1, 0, 1, 1)],
    "prompt beside page edges": [(2, 0, 131, 1), (0, 63, 1, 1), (1, 64, 1, 1)],
    "trees across pages": [(2, 60, 1, 64), (0, 127, 1, 9), (1, 0, 1, 30)],
    "trees after chains": [(0, 129, 1, 12), (1, 128, 60, 20), (2, 190, 1, 40)],
}


def layer_case(cache, cap=None, sinks=False, slow=False, capacity=CAPACITY, **options):
    """Stores and attends in each layer, and commits in all."""
    store = RopeAndStore(cache, **{"pairs": cache.head_size // 2, "scale": 0.25, **options})
    chains = {f"store{layer}": Chain(store, layer=layer) for layer in range(LAYERS)}
    attention = PagedAttention(cache, cap, has_sinks=sinks)
    chains |= {f"attend{layer}": Chain(attention, layer=layer) for layer in range(LAYERS)}
    name = f"{cache.heads}by{cache.kv_heads}x{cache.head_size}-{cache.format.name}-window{cache.window}"
    return Case(**chains, commit=CommitKv(cache), name=name + "-sinks" * sinks, capacity=capacity, slow=slow)


def on_grid(rng, *shape):
    """Returns multiples of 1/64, whose rotation float32 computes exactly, so that all round a key to the same."""
    return np.clip(np.round(normal(rng, *shape) * 64) / 64, -LARGEST, LARGEST)


class Cache:
    """Drives one case's cache. Pages are shuffled, and what no row may see holds NaN."""

    def __init__(self, run, step, case, rounding, rng):
        self._run = run
        self._step = step
        self._rng = rng
        self._op = case.operator(RopeAndStore)
        self._shape = self._op.cache
        self._norms = {name: 1 + normal(rng, self._shape.head_size) / 4 for name in ("query_norm", "key_norm")}
        self._sinks = np.linspace(-1, 6, self._shape.heads, dtype=np.float32)
        self.error = rounding.attention_error(LARGEST)
        if self._shape.format is Q8 and rounding.float16:
            self.error += 2 * FLOAT16_ERROR * LARGEST  # a decoded key and a decoded value are rounded too
        self._table = getattr(step, self._shape.table)
        self._table[:] = rng.permutation(POOL_UNITS)[: self._table.size].reshape(self._table.shape)

    def fill(self, entries, layer):
        """Stores NaN in all the pages that the entries will reach, and then the text before them."""
        for entry in entries:
            pages = (entry.root_position + len(entry.parents)) // PAGE + 1
            self._store_text(entry.slot, pages * PAGE, layer, poisoned=True)
            self._store_text(entry.slot, entry.start, layer)
        if self._shape.window:
            self._give_back_pages(entries, layer)

    def store(self, layer, projected=None, cos_sin=None):
        rows = self._step.rows
        if projected is None:
            projected = on_grid(self._rng, rows, self._shape.projection_width(self._op.gated, self._op.parts))
        if cos_sin is None:
            cos_sin = on_grid(self._rng, rows, 2, self._op.pairs)
        poisoned = np.isnan(projected).any()
        self._run(f"store{layer}", projected=projected, cos_sin=cos_sin, **self._norms, compare=not poisoned)

    def random_queries(self):
        queries = np.float32(np.float16(normal(self._rng, self._step.rows, self._shape.query_width)))
        return queries * 2.0 ** -(self._shape.head_size.bit_length() // 2)  # scores of a few units

    def attend(self, layer, queries=None, **options):
        queries = self.random_queries() if queries is None else queries
        return self._run(f"attend{layer}", queries=queries, sinks=self._sinks, **{"atol": self.error, **options})[
            "result"
        ]

    def _store_text(self, slot, length, layer, poisoned=False):
        most = self._step.capacity.rows
        for start in range(0, length, most):
            rows = lay_out(self._step, [Entry(slot, start, min(most, length - start))])
            width = self._shape.projection_width(self._op.gated, self._op.parts)
            self.store(layer, np.full((rows, width), np.nan, np.float32) if poisoned else None)

    def _give_back_pages(self, entries, layer):
        """Another sequence overwrites the pages that lie wholly behind the window."""
        for entry in entries:
            unseen = max(entry.start + 1 - self._shape.window, 0)
            self._store_text(entry.slot, unseen // PAGE * PAGE, layer, poisoned=True)


@pytest.fixture
def cache(run, step, case, rounding, rng):
    return Cache(run, step, case, rounding, rng)


GROUPED = layer_case(CacheShape(LAYERS, 6, 2, 20, F16), pairs=6)
GROUPED_Q8 = layer_case(CacheShape(LAYERS, 6, 2, 24, Q8), pairs=6, sinks=True)
SHAPES = [
    GROUPED,
    GROUPED_Q8,
    layer_case(CacheShape(LAYERS, 2, 2, 128, KV_FORMATS["f32"])),
    layer_case(CacheShape(LAYERS, 2, 1, 16, F16, window=66, table="window_table"), cap=2.0, pairs=0),
    layer_case(CacheShape(LAYERS, 4, 2, 20, F16, window=3), sinks=True, slow=True),
    layer_case(CacheShape(LAYERS, 7, 1, 64, F16), slow=True),
    layer_case(CacheShape(LAYERS, 2, 1, 256, F16), slow=True),
    layer_case(CacheShape(LAYERS, 2, 1, 16, Q8, window=66, table="window_table"), cap=2.0, pairs=0, slow=True),
    layer_case(CacheShape(LAYERS, 4, 2, 21, Q8, window=3), slow=True),
    layer_case(CacheShape(LAYERS, 2, 2, 64, Q8), slow=True),
    layer_case(CacheShape(LAYERS, 7, 1, 96, Q8), slow=True),
    layer_case(CacheShape(LAYERS, 2, 1, 128, Q8), slow=True),
    layer_case(CacheShape(LAYERS, 2, 1, 256, Q8), slow=True),
    layer_case(CacheShape(LAYERS, 8, 1, 512, F16), slow=True),
    layer_case(CacheShape(LAYERS, 16, 1, 512, Q8), slow=True),  # Gemma 4 12B's full layers
    layer_case(CacheShape(LAYERS, 2, 1, 272, Q8), slow=True),
]

# With so many K/V heads a GPU has few splits, each of which gets several pages.
LONG_CAPACITY = replace(CAPACITY, sequences=2, context=960)
LONG = [
    layer_case(CacheShape(LAYERS, 40, 40, 8, format), sinks=format is F16, capacity=LONG_CAPACITY, slow=True)
    for format in (F16, Q8)
]


@on(*SHAPES)
@pytest.mark.parametrize("batch", BATCHES)
def test_attention_before_and_after_a_commit(cache, run, step, rng, batch):
    entries = random_entries(rng, BATCHES[batch])
    cache.fill(entries, layer=1)
    lay_out(step, entries)
    cache.store(layer=1)
    cache.attend(layer=1)

    following = accept_last_nodes(step, entries)
    run("commit")
    lay_out(step, following)
    cache.store(layer=1)
    cache.attend(layer=1)


@on(*SHAPES, *LONG)
def test_a_path_has_the_same_bits_in_a_tree_in_a_prompt_and_row_by_row(cache, case, step, rng):
    """The tree crosses a page. Beside the long prompt, a GPU's blocks no longer divide the context."""
    op = case.operator(RopeAndStore)
    tree, prompt = random_entries(rng, [(0, case.capacity.context - 70, 1, 64), (1, 0, 130, 1)])
    cache.fill([tree], layer=0)
    rows = lay_out(step, [tree])
    projected = on_grid(rng, rows + prompt.chain, op.cache.projection_width(op.gated))
    cos_sin = on_grid(rng, rows + prompt.chain, 2, op.pairs)
    lay_out(step, [tree, prompt])
    queries = cache.random_queries()

    def attend(entries, chosen):
        lay_out(step, entries)
        cache.store(0, projected[chosen], cos_sin[chosen])
        return cache.attend(0, queries[chosen])

    path = [0, *max((lineage(tree.parents, node) for node in range(rows)), key=len)]
    expected = attend([tree], list(range(rows)))[path]
    assert len(path) > 8
    chain = Entry(tree.slot, tree.start, len(path))
    assert (attend([chain, prompt], [*path, *range(rows, len(queries))])[: len(path)] == expected).all()
    for depth in (0, len(path) // 2, len(path) - 1):
        assert (attend([Entry(tree.slot, tree.start + depth)], [path[depth]]) == expected[depth]).all()


@on(layer_case(CacheShape(LAYERS, 4, 2, 20, F16, window=66, window_from=Place.CELL), slow=True))
def test_a_row_at_its_block_s_end_counts_its_window_from_its_cell(cache, step):
    """The windows of the second block start on two pages."""
    blocks = [Entry(0, 3, 16), Entry(2, 120, 20)]
    cache.fill(blocks, layer=1)
    lay_out(step, blocks)
    cache.store(layer=1)
    for entry, block in enumerate(blocks):
        step.row_place[step.chain_rows(entry), Place.POSITION] = block.root_position
        step.row_place[step.chain_rows(entry), Place.SHARED] = block.root_position + 1
    cache.attend(layer=1)


def see_whole_image(step, entry, image):
    places = step.row_place[step.chain_rows(entry).start : step.root_row[entry] + 1]
    places[np.isin(places[:, Place.POSITION], image), Place.SHARED] = image.stop


@on(*SHAPES, layer_case(CacheShape(LAYERS, 2, 1, 16, F16, causal=True)))
def test_an_image_s_rows_see_its_later_ones_in_any_chunk(cache, step, rng):
    """The image is longer than a window, a page and a tile. Once it is stored, a part of it has the same bits alone."""
    prompt, tree = random_entries(rng, [(2, 50, 120, 1), (0, 70, 1, 9)])
    image = range(59, 161)
    cache.fill([prompt, tree], layer=1)
    lay_out(step, [prompt, tree])
    see_whole_image(step, 0, image)
    cache.store(layer=1)
    queries = cache.random_queries()
    whole = cache.attend(1, queries)

    lay_out(step, [Entry(prompt.slot, prompt.start + 5, 20)])
    see_whole_image(step, 0, image)
    assert (cache.attend(1, queries[5:25]) == whole[5:25]).all()


def packing_case(format, **options):
    """Follows attention with a matmul by the identity, which either format holds exactly."""
    cache = CacheShape(LAYERS, 2, 1, 32, F16)
    matmul = Matmul(WEIGHT_FORMATS[format], cache.query_width, cache.query_width)
    packed = Chain(PagedAttention(cache, packing=matmul.format.input_packing), matmul, layer=0)
    store = Chain(RopeAndStore(cache, pairs=16, scale=0.25), layer=0)
    return Case(store0=store, attend0=packed, name=f"packed-{format}", capacity=replace(CAPACITY, rows=8), **options)


@on(packing_case("q4"), packing_case("f16", slow=True))
def test_attention_packs_its_result(cache, case, step, rounding, rng):
    matmul = case.operator(Matmul)
    lay_out(step, random_entries(rng, [(2, 0, 2, 5), (0, 0, 1, 1)]))
    cache.store(layer=0)
    identity = matmul.format.encode(np.eye(matmul.in_features, dtype=np.float32))
    error = rounding.packing_error(np.full((1, matmul.in_features), LARGEST), matmul.format.input_packing)
    cache.attend(layer=0, weight=identity, atol=cache.error + error)


@on(GROUPED, GROUPED_Q8)
def test_layers_are_kept_apart_and_committed_together(cache, run, step, rng):
    entries = [Entry(1, 0, 2, (-1, 0, 0, 2, 1, 3)), Entry(0, 0, 3)]
    for _ in range(2):
        lay_out(step, entries)
        for layer in range(LAYERS):
            cache.store(layer)
        for layer in range(LAYERS):
            cache.attend(layer)
        entries = accept_last_nodes(step, entries)
        run("commit")


@on(GROUPED)
def test_a_row_without_a_cell_stores_nothing(cache, step):
    """Neither in its own place, nor at index -1 of the page or of the page table."""
    text = [Entry(0, 0, PAGE + 6), Entry(1, 0, PAGE)]
    lay_out(step, text)
    cache.store(layer=0)
    step.page_table[0, -1] = step.page_table[0, 0]
    step.row_place[: step.rows, Place.CELL] = -1
    cache.store(layer=0)
    lay_out(step, text)
    cache.attend(layer=0)


@on(GROUPED)
def test_values_beyond_float16_saturate(cache, op, step, rng):
    lay_out(step, [Entry(0, 0)])
    projected = on_grid(rng, 1, op.cache.projection_width(gated=False))
    projected[0, -2:] = (1e6, -1e6)
    cache.store(0, projected)
    assert cache.attend(layer=0)[0, -2:].tolist() == pytest.approx([65504, -65504])


@on(layer_case(CacheShape(LAYERS, 6, 2, 24, Q8), pairs=6))
@pytest.mark.parametrize(("peak", "stored"), [(0, 0), (1e-9, 0), (127 * 2.0**-20, 127 * 2.0**-20), (1e30, 127 * 515.5)])
def test_a_scale_may_be_zero_subnormal_or_saturated(cache, op, step, peak, stored):
    lay_out(step, [Entry(0, 0)])
    projected = np.zeros((1, op.cache.projection_width(gated=False)), np.float32)
    projected[0, -2:] = (peak, -peak)
    cache.store(0, projected)
    assert cache.attend(layer=0)[0, -2:].tolist() == pytest.approx([stored, -stored])


@on(
    layer_case(CacheShape(LAYERS, 6, 2, 20, F16), pairs=6, norm_epsilon=1e-2, gated=True),
    layer_case(CacheShape(LAYERS, 4, 2, 20, F16), norm_epsilon=1e-2, parts="qk", norms_values=True),
)
def test_heads_are_normed_and_gates_left_out(cache, step, rng):
    """A normed key is not on the grid, so an element may round to the next float16. That moves one score."""
    largest_term = 8  # of a score, with room to spare
    lay_out(step, random_entries(rng, [(2, 0, 9, 5), (0, 0, 1, 1)]))
    cache.store(layer=0)
    cache.attend(layer=0, atol=cache.error + FLOAT16_ERROR * largest_term * LARGEST)


@on(
    Case(
        Chain(RopeAndStore(CacheShape(1, 6, 2, 24, Q8), 6, 0.25, 1e-2, parts="q", growth=QueryGrowth(0.3, 5)), layer=0),
        capacity=CAPACITY,
    )
)
def test_queries_alone_which_grow_with_their_position(run, op, step, rng):
    rows = lay_out(step, random_entries(rng, [(2, 0, 9, 5), (0, 200, 1, 1)]))
    norm = 1 + normal(rng, op.cache.head_size) / 4
    run(projected=normal(rng, rows, op.cache.query_width), cos_sin=normal(rng, rows, 2, op.pairs), query_norm=norm)


@on(*LONG)
def test_a_context_that_is_split_into_many_parts(cache, step, rng):
    entries = random_entries(rng, [(0, 890, 2, 20)])
    cache.fill(entries, layer=0)
    lay_out(step, entries)
    cache.store(layer=0)
    cache.attend(layer=0)


@on(Case(RopeTable(10, magnitude=1.25), capacity=CAPACITY), Case(RopeTable(70, long_after=100), capacity=CAPACITY))
@pytest.mark.parametrize("context", [100, 101])
def test_rotation_is_accurate_far_into_the_context(run, op, step, context):
    positions = [0, 1, 2, 3, 63, 1000, 8191, 131071, 999999]
    step.row_count[0] = len(positions)
    step.row_place[: step.rows, Place.POSITION] = positions
    step.context_size[0] = context
    [count] = op.inputs["frequencies"].shape
    run(frequencies=np.geomspace(1, 1e-5, count, dtype=np.float32), rtol=1.2e-7, atol=1e-7)


@on(
    Case(GateHeads(CacheShape(LAYERS, 6, 2, 20, F16)), capacity=CAPACITY),
    Case(GateHeads(CacheShape(LAYERS, 3, 1, 20, F16), per_head=True), capacity=CAPACITY),
)
def test_gate_heads(run, op, rng):
    run(x=normal(rng, 9, op.cache.query_width), projected=normal(rng, 9, op.inputs["projected"].shape[1]) * 5)
