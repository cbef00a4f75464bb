"""Tilings on cards that nobody has at hand."""

import itertools
from dataclasses import replace

import pytest

from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES
from gorgon.tir_kernels.cuda.tiling import Tilings

WORD_BYTES = 4
DRIVER_BYTES = 1024  # of shared memory, for each block
SLAB_WEIGHTS = 32 * 32
SLAB_WORDS = {
    name: int(format.bytes_per_weight * SLAB_WEIGHTS / WORD_BYTES)
    for name, format in WEIGHT_FORMATS.items()
    if name != "f32"
}
# Outputs and inputs, from a router and SmolLM2-135M to Llama 70B and an output layer.
MATRICES = [(8, 4096), (576, 576), (4096, 4096), (6144, 4096), (4096, 14336), (57344, 8192), (151936, 896), (70, 77)]
CARDS = {**ARCHITECTURES, "RTX 5060": replace(ARCHITECTURES["sm_120"], multiprocessors=30)}


def shared_bytes(tiling):
    stages = max(tiling.stages * tiling.slices * tiling.slice_words, tiling.least_words)
    return (stages + tiling.shared_total_tiles * 8 * tiling.panels * 32) * WORD_BYTES


@pytest.mark.parametrize("name", CARDS)
def test_every_tiling_fits_the_card_and_covers_the_inputs(name):
    card = CARDS[name]
    for slab_words, (outputs, inputs) in itertools.product(SLAB_WORDS.values(), MATRICES):
        tilings = Tilings(card, slab_words, outputs, inputs)
        count, groups = tilings.segments.count, tilings.segments.groups
        assert (count - 1) * groups * 32 < inputs <= count * groups * 32
        for tiling in (*map(tilings.sliced, (8, 16, 32)), *map(tilings.split, (16, 32)), tilings.tall(64)):
            assert tiling.is_pipelined
            assert tiling.segment_steps * tiling.groups == groups
            assert shared_bytes(tiling) <= card.shared_bytes
            taken = tiling.resident_blocks * (shared_bytes(tiling) + DRIVER_BYTES)
            assert taken <= card.shared_bytes_per_multiprocessor


def test_two_blocks_share_a_multiprocessor_of_a_card_with_99_kb():
    tilings = Tilings(CARDS["RTX 5060"], SLAB_WORDS["q4"], 28672, 4096)
    assert tilings.sliced(8).resident_blocks == tilings.tall(64).resident_blocks == 2


def test_one_wave_of_blocks_cannot_share_a_multiprocessor():
    card = CARDS["sm_90"]
    tiling = Tilings(card, SLAB_WORDS["q4"], 28672, 4096).sliced(8)
    assert 2 * (shared_bytes(tiling) + DRIVER_BYTES) > card.shared_bytes_per_multiprocessor
