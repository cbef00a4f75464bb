import numpy as np
import pytest

from gorgon.formats.kv import KV_FORMATS
from gorgon.formats.state import PAGE, Capacity, Place
from gorgon.tir_kernels.cpu.attention import paged_attention
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cpu.split_context import Segmenting
from gorgon.tir_kernels.ops.attention import CacheShape, CommitKv, PagedAttention, RopeAndStore, RopeTable
from tests.tir_kernels.harness import (
    Library,
    Loop,
    assert_close,
    assert_same_bits,
    lay_out,
    lineage,
    normal,
    random_tree,
    softmax,
)

CAPACITY = Capacity(3, 300, 256, 32)
F32 = KV_FORMATS["f32"]
F16 = KV_FORMATS["f16"]
SHAPES = [CacheShape(2, 2, 2, 128, F32), CacheShape(2, 6, 2, 64, F16), CacheShape(2, 7, 1, 20, F16)]
SHAPES += [CacheShape(2, 4, 2, 20, F16, window) for window in (3, 66)]
LAYER, MAGNITUDE, CAP = 1, 1.25, 2.0


@pytest.fixture(
    scope="module",
    params=SHAPES,
    ids=lambda shape: f"{shape.group}x{shape.head_size}-{shape.format.dtype}-{shape.window}",
)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def run(any_isa, shape):
    split = Segmenting(pages=1 + (shape.group == 3), per_wave=1)  # so short that these batches need several waves
    attention = PagedAttention(shape, CAP if shape.window else None)
    k = CpuBuilder("attention", ISAS[any_isa], CAPACITY, attention)
    paged_attention(k, attention, split)
    kernels = {
        "attention": k.finish(),
        "rotation": RopeTable(shape.head_size // 2, MAGNITUDE),
        "store": RopeAndStore(shape, shape.head_size // 2, shape.head_size**-0.5),
        "keep": CommitKv(shape),
    }
    return Library(any_isa, kernels, CAPACITY)


def new_cache(rng, shape):
    """Shuffled pages full of NaN, which no cell that a row cannot see may leak."""
    s = Loop(CAPACITY)
    s.page_table[:] = rng.permutation(s.page_table.size).reshape(s.page_table.shape)
    return s, np.full(
        (s.page_table.size, shape.layers, shape.kv_heads, 2, PAGE * shape.head_size), np.nan, shape.format.dtype
    )


def cell(s, pool, slot, index):
    """Views of one cell's keys and values, as [layer, head, element]."""
    page = pool[s.page_table[slot, index // PAGE]]
    keys, values = page[:, :, 0].reshape(*page.shape[:2], -1, PAGE), page[:, :, 1].reshape(*page.shape[:2], PAGE, -1)
    return keys[..., index % PAGE], values[:, :, index % PAGE]


def random_batch(rng, shape, spans):
    s, pool = new_cache(rng, shape)
    entries = [(slot, start, chain, random_tree(rng, size)) for slot, start, chain, size in spans]
    for slot, start, chain, parents in entries:
        oldest = max(start - shape.window + 1, 0) // PAGE * PAGE if shape.window else 0
        for index in range(oldest, start + chain + len(parents) - 1):
            for part in cell(s, pool, slot, index):
                part[...] = normal(rng, *part.shape)
    return s, pool, entries, normal(rng, lay_out(s, entries), shape.heads, shape.head_size) / 2


def attend(run, s, pool, queries):
    return run("attention", s, rows=len(queries), layer=LAYER, queries=queries, pages=pool)[0].reshape(queries.shape)


BATCHES = [  # slot, start, chain, tree size
    [(1, 0, 1, 1)],
    [(2, 0, 131, 1), (0, 63, 1, 1), (1, 64, 1, 1)],
    [(2, 60, 1, 64), (0, 127, 1, 9), (1, 0, 1, 30)],
    [(0, 129, 1, 12), (1, 128, 60, 20), (2, 190, 1, 40)],
    [(1, 10, 50, 40), (2, 120, 3, 21), (0, 62, 1, 2)],
]


@pytest.mark.parametrize("spans", BATCHES)
def test_attention(run, shape, rng, spans):
    s, pool, entries, queries = random_batch(rng, shape, spans)
    result, expected = attend(run, s, pool, queries), []
    for slot, start, chain, parents in entries:
        root = start + chain - 1
        stored = np.array([cell(s, pool, slot, index) for index in range(root + len(parents))], float)[:, :, LAYER]
        seen = [list(range(at + 1)) for at in range(start, root + 1)]
        seen += [[*range(root + 1), *(root + n for n in lineage(parents, node))] for node in range(1, len(parents))]
        for cells in seen:
            keys, values = stored[cells[-shape.window :]].transpose(1, 2, 0, 3)
            query = queries[len(expected)].reshape(shape.kv_heads, shape.group, -1)
            scores = CAP * np.tanh(query @ keys.mT / CAP) if shape.window else query @ keys.mT
            expected.append((softmax(scores) @ values).reshape(shape.heads, -1))
    assert_close(result, expected, 3e-5)
    with run.threads(3):
        assert_same_bits(attend(run, s, pool, queries), result)


@pytest.mark.parametrize("spans", BATCHES[2:])
def test_a_kept_path_decodes_to_the_bits_it_had_in_the_tree(run, shape, rng, spans):
    s, pool, entries, queries = random_batch(rng, shape, spans)
    in_tree, expected, rows = attend(run, s, pool, queries), pool.copy(), []
    for entry, (slot, start, chain, parents) in enumerate(entries):
        path, root = [0, *lineage(parents, len(parents) - 1)], start + chain - 1
        s.accepted_count[entry], s.accepted_rows[entry, : len(path)] = len(path), s.root_row[entry] + path
        for depth, node in enumerate(path):
            rows.append((s.root_row[entry] + node, slot, root + depth))
            for to, source in zip(cell(s, expected, slot, root + depth), cell(s, pool, slot, root + node), strict=True):
                to[...] = source
    run("keep", s, sequences=3, pages=pool)
    assert_same_bits(pool, expected)
    for row, slot, position in rows:
        lay_out(s, [(slot, position, 1, [-1])])
        assert_same_bits(attend(run, s, pool, queries[row : row + 1])[0], in_tree[row])


def test_rotation_is_accurate_far_into_the_context(run, shape):
    s, positions = Loop(CAPACITY), np.float32([0, 1, 2, 3, 63, 1000, 8191, 131071, 999999])
    s.row_place[:9, Place.POSITION] = positions
    frequencies = np.geomspace(1, 1e-5, shape.head_size // 2, dtype=np.float32)
    angles = np.outer(positions, frequencies).astype(float)
    expected = np.stack([np.cos(angles), np.sin(angles)], 1) * MAGNITUDE
    assert_close(run("rotation", s, rows=9, frequencies=frequencies), expected, 1e-7)


def test_rotate_and_store(run, shape, rng):
    s, pool = new_cache(rng, shape)
    pool[...] = 7
    rows = lay_out(s, [(2, 30, 70, [-1]), (0, 60, 1, random_tree(rng, 12))])
    s.row_place[5, Place.CELL] = -1
    projected = normal(rng, rows, shape.heads + 2 * shape.kv_heads, shape.head_size)
    projected[0, -1, :2] = 1e6, -1e6  # float16 must clip these, not overflow
    turn, expected = normal(rng, rows, 2, shape.head_size // 2), pool.copy()
    low, high = np.split(projected.astype(float), 2, -1)
    turned = (low + 1j * high) * (turn[:, :1] + 1j * turn[:, 1:])
    turned, most = np.concatenate([turned.real, turned.imag], -1), np.finfo(shape.format.dtype).max
    for row, (slot, _, index) in enumerate(s.row_place[:rows, :3]):
        if index >= 0:
            keys, values = cell(s, expected, slot, index)
            keys[LAYER] = turned[row, shape.heads : -shape.kv_heads]
            values[LAYER] = projected[row, -shape.kv_heads :].clip(-most, most)
    queries = run("store", s, rows=rows, layer=LAYER, projected=projected, cos_sin=turn, pages=pool)
    assert_close(queries.reshape(rows, shape.heads, -1), turned[:, : shape.heads] / shape.head_size**0.5)
    assert_close(pool.astype(float), expected, 1e-3 if shape.format.dtype == "float16" else 1e-5)
