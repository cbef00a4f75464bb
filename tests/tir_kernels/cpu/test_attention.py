import numpy as np
import pytest

from gorgon.formats.kv import KV_FORMATS
from gorgon.formats.state import PAGE, Capacity, Place
from gorgon.tir_kernels.cpu.attention import paged_attention
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cpu.split_context import Segmenting
from gorgon.tir_kernels.ops.attention import KEYS, CacheShape, CommitKv, PagedAttention, RopeAndStore
from gorgon.tir_kernels.ops.rope import RopeTable
from tests.support.numerics import assert_close, assert_same_bits, normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.ops.test_attention import on_grid
from tests.tir_kernels.steps import Entry, accept_last_nodes, lay_out, neutral_step, random_entries

CAPACITY = Capacity(sequences=3, rows=300, context=256, vocabulary=32)
F16 = KV_FORMATS["f16"]
Q8 = KV_FORMATS["q8"]
SHAPES = [
    CacheShape(2, 2, 2, 128, KV_FORMATS["f32"]),
    CacheShape(2, 6, 2, 64, F16),
    CacheShape(2, 7, 1, 20, F16),
    CacheShape(2, 4, 2, 20, F16, window=3),
    CacheShape(2, 4, 2, 20, F16, window=66),
    CacheShape(2, 2, 2, 64, Q8),
    pytest.param(CacheShape(2, 7, 1, 20, Q8, window=66), marks=pytest.mark.slow),
]
LAYER = 1
BATCHES = [  # the slot, the start, the chain and the size of the tree
    [(1, 0, 1, 1)],
    [(2, 0, 131, 1), (0, 63, 1, 1), (1, 64, 1, 1)],
    [(2, 60, 1, 64), (0, 127, 1, 9), (1, 0, 1, 30)],
    [(0, 129, 1, 12), (1, 128, 60, 20), (2, 190, 1, 40)],
    [(1, 10, 50, 40), (2, 120, 3, 21), (0, 62, 1, 2)],
]


@pytest.fixture(
    scope="module",
    params=SHAPES,
    ids=lambda shape: f"{shape.group}x{shape.head_size}-{shape.format.name}-{shape.window}",
)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def attention(shape):
    return PagedAttention(shape, cap=2.0 if shape.window else None)


@pytest.fixture(scope="module")
def run(any_isa, shape, attention):
    split = Segmenting(pages=1 + (shape.group == 3), per_wave=1)  # so short that these batches need several waves
    k = CpuBuilder("attention", ISAS[any_isa], CAPACITY, attention)
    paged_attention(k, attention, split)
    kernels = {
        "attention": k.finish(),
        "rotation": RopeTable(shape.head_size // 2, magnitude=1.25),
        "store": RopeAndStore(shape, shape.head_size // 2, shape.head_size**-0.5),
        "commit": CommitKv(shape),
    }
    return Library(any_isa, kernels, CAPACITY)


@pytest.fixture
def step(rng):
    step = neutral_step(CAPACITY)
    step.page_table[:] = rng.permutation(step.page_table.size).reshape(step.page_table.shape)
    return step


@pytest.fixture
def pages(step, shape):
    """The pages as the references have them. They are full of NaN, which no cell that a row cannot see may leak."""
    return np.full((step.page_table.size, *shape.pages().shape[1:]), np.nan, np.float32)


def in_cpu_layout(shape, pages):
    """A page's keys lie as [element][cell], and its values as [cell][element]. Any scales follow each."""
    stored = shape.format.encode(pages)
    elements = stored["codes"] if shape.format is Q8 else stored
    pool = elements.reshape(*pages.shape[:4], -1).copy()
    pool[:, :, :, KEYS] = elements[:, :, :, KEYS].mT.reshape(*pages.shape[:3], -1)
    if shape.format is Q8:
        return np.concatenate([pool, stored["scale"][..., 0].copy().view(np.int8)], axis=-1)
    return pool


def random_batch(rng, shape, step, pages, spans):
    """Lays out a batch and fills the cells that it may read. Returns its entries and its queries."""
    entries = random_entries(rng, spans)
    rows = lay_out(step, entries)
    for entry in entries:
        oldest = max(entry.start - shape.window + 1, 0) // PAGE * PAGE if shape.window else 0
        cells = np.arange(oldest, entry.root_position + len(entry.parents))
        drawn = normal(rng, len(cells), shape.layers, shape.kv_heads, 2, shape.head_size)
        stored = shape.format.decode(shape.format.encode(drawn))
        pages[step.page_table[entry.slot, cells // PAGE], :, :, :, cells % PAGE] = stored
    return entries, normal(rng, rows, shape.query_width) / 2


def attend(run, step, pool, queries):
    return run("attention", step, layer=LAYER, queries=queries, pages=pool)[0]


@pytest.mark.parametrize("spans", BATCHES)
def test_attention(run, attention, shape, step, pages, rng, spans):
    _, queries = random_batch(rng, shape, step, pages, spans)
    pool = in_cpu_layout(shape, pages)
    result = attend(run, step, pool, queries)
    assert_close(result, attention.reference(step, LAYER, queries, pages)["result"], 3e-5)
    with run.threads(3):
        assert_same_bits(attend(run, step, pool, queries), result)


@pytest.mark.parametrize("spans", BATCHES[2:])
def test_a_kept_path_decodes_to_the_bits_it_had_in_the_tree(run, shape, step, pages, rng, spans):
    entries, queries = random_batch(rng, shape, step, pages, spans)
    pool = in_cpu_layout(shape, pages)
    in_tree = attend(run, step, pool, queries)

    accept_last_nodes(step, entries)
    run("commit", step, pages=pool)
    run.operators["commit"].reference(step, pages)
    assert_same_bits(pool, in_cpu_layout(shape, pages))

    places = step.row_place.copy()
    for row in [row for entry in range(len(entries)) for row in step.accepted_path(entry)]:
        lay_out(step, [Entry(places[row, Place.SLOT], places[row, Place.POSITION])])
        assert_same_bits(attend(run, step, pool, queries[row : row + 1])[0], in_tree[row])


def test_rotation_is_accurate_far_into_the_context(run, shape, step):
    positions = [0, 1, 2, 3, 63, 1000, 8191, 131071, 999999]
    step.row_count[0] = len(positions)
    step.row_place[: step.rows, Place.POSITION] = positions
    frequencies = np.geomspace(1, 1e-5, shape.head_size // 2, dtype=np.float32)
    expected = run.operators["rotation"].reference(step, frequencies)["cos_sin"]
    assert_close(run("rotation", step, frequencies=frequencies), expected, 1e-7)


def test_rotate_and_store(run, shape, step, pages, rng):
    pages[...] = 7
    pool = in_cpu_layout(shape, pages)
    rows = lay_out(step, random_entries(rng, [(2, 30, 70, 1), (0, 60, 1, 12)]))
    step.row_place[5, Place.CELL] = -1
    projected = on_grid(rng, rows, shape.projection_width(gated=False))
    projected[0, -2:] = (1e6, -1e6)  # float16 must clip these, not overflow
    inputs = {"layer": LAYER, "projected": projected, "cos_sin": on_grid(rng, rows, 2, shape.head_size // 2)}

    queries = run("store", step, **inputs, pages=pool)
    assert_close(queries, run.operators["store"].reference(step, **inputs, pages=pages)["queries"])
    np.testing.assert_array_equal(pool, in_cpu_layout(shape, pages))
