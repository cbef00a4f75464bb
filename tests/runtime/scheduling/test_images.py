"""The workloads of `test_scheduler` with images, whose rows all have the same token."""

import random

import numpy as np
import pytest

from gorgon.runtime.images.base import EncodedImage, PromptImage
from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.block_pool import BlockPool
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.scheduling.sequence import Sequence
from tests.runtime.scheduling.test_scheduler import KINDS, PAGE, ROWS, SLOTS, Host

ROW_TOKEN = 9
LARGEST = 14  # rows of an image, which are more than a usual step has


def prompt(*parts, encoded, whole=False, **fields):
    """Each part is a list of tokens, or an image's digest and its number of rows."""
    tokens = []
    images = []
    for part in parts:
        if isinstance(part, tuple):
            digest, rows = part
            images.append(PromptImage(digest, np.arange(len(tokens), len(tokens) + rows), None, None))
            part = [ROW_TOKEN] * rows
        tokens += part
    runs = [run for image in images for run in image.runs] if whole else []
    return Sequence(tokens, tuple(images), encoded=encoded, whole_runs=runs, **fields)


class ImageHost(Host):
    def __init__(self, kind, **sizes):
        super().__init__(kind, most_rows=LARGEST + SLOTS, **sizes)
        self.encoded = {}

    def content(self, sequence):
        text = list(sequence.tokens)
        for image in sequence.images:
            for row, position in enumerate(image.positions):
                text[position] = (image.digest, row)
        return text

    def encode_one(self):
        for sequence in self.scheduler.running:
            if missing := sequence.missing_rows():
                image, row = missing
                self.encoded[image.digest] = EncodedImage(row, None)
                return

    def _run(self, sequence, rows, generator):
        end = sequence.computed + rows
        assert not any(run.start < end < run.stop for run in sequence.whole_runs)
        for image in sequence.images:
            assert all(
                row >= self.encoded[image.digest].first_row for row in image.rows_between(sequence.computed, end)
            )
        return super()._run(sequence, rows, generator)


@pytest.mark.parametrize(("kind", "whole"), [*((kind, False) for kind in KINDS), ("attention", True), ("window", True)])
def test_no_image_is_cut_confused_or_run_before_it_is_encoded(kind, whole):
    for seed in range(4):
        generator = random.Random(seed)
        host = ImageHost(kind, pages=40, windows=16, states=8)
        limits = {}
        reused = 0
        for step in range(1500):
            if step < 300 and generator.random() < 0.15:
                first = (generator.choice([b"a", b"b"]), LARGEST)
                second = (generator.choice([b"c", b"d"]), 5)
                sequence = prompt(
                    [1] * 6, first, [1], second, [generator.randrange(2)], encoded=host.encoded, whole=whole
                )
                limits[sequence] = len(sequence.tokens) + generator.randrange(1, 20)
                host.scheduler.add(sequence)
            if generator.random() < 0.05:
                host.encoded.clear()
            if generator.random() < 0.5:
                host.encode_one()
            reused += sum(sequence.reused > 8 for sequence in host.step(generator))
            for sequence in [each for each in limits if len(each.tokens) >= limits[each]]:
                host.scheduler.remove(sequence)
                del limits[sequence]
        assert not limits
        assert reused


def chunks_of(scheduler, sequence):
    scheduler.add(sequence)
    chunks = []
    while sequence.pending:
        [(_, rows)] = scheduler.next_batch()
        chunks.append((sequence.computed, rows))
        scheduler.advance(sequence, rows, [])
    return chunks


@pytest.fixture
def scheduler():
    return Scheduler(Allocator(PAGE, BlockPool(200, 4)), SLOTS, LARGEST + SLOTS, outputs=ROWS, chunk_rows=ROWS)


@pytest.mark.parametrize(
    ("before", "chunks"), [(3, [(0, 17), (17, 10), (27, 2)]), (8, [(0, 8), (8, 14), (22, 10), (32, 2)])]
)
def test_only_a_whole_image_makes_a_step_longer(scheduler, before, chunks):
    sequence = prompt([1] * before, (b"a", LARGEST), [1] * 12, encoded={b"a": EncodedImage(0, None)}, whole=True)
    assert chunks_of(scheduler, sequence) == chunks


def test_a_whole_image_is_primed_if_all_its_rows_need_logits(scheduler):
    fields = {"shares_prefix": False, "chunk_limit": 6}
    sequence = prompt([1] * 3, (b"a", LARGEST), [1], encoded={b"a": EncodedImage(0, None)}, whole=True, **fields)
    assert chunks_of(scheduler, sequence) == [(0, 3), (3, LARGEST), (3, 6), (9, 6), (15, 3)]
