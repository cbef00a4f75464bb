"""When the loop encodes an image, and what its other requests notice of that."""

import io
import queue
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.runtime.results import Output
from tests.runtime.images.support import FIRST, OPENING, SAMPLED, SECOND, TALL, answer, chat, counting_passes
from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES
from tests.support.families.cases_siglip import IDEFICS3

TILES = 5  # of FIRST, with the view of the whole
PATIENCE = 60  # seconds, after which a test has hung


def load(folder, **options):
    return Engine(folder, "f32", "off", threads=1, context_window_size=512, **options)


@pytest.fixture
def engine(saved):
    with load(saved(IDEFICS3)[1]) as engine:
        yield engine


def request(engine, prompt, **options):
    events = queue.SimpleQueue()
    return engine.prepare(prompt, events.put, SAMPLED | options), events


def output_of(events):
    deltas = []
    while not (deltas and deltas[-1].finish_reason):
        if isinstance(event := events.get(timeout=PATIENCE), Exception):
            raise event
        deltas.append(event)
    return Output.join(deltas)


@pytest.mark.parametrize("sharing", ["all", "none"])
def test_choices_share_an_image_s_rows_which_stay_only_if_requests_may_share(saved, sharing):
    with load(saved(IDEFICS3)[1], sharing=sharing) as engine, counting_passes(engine) as encode:
        engine.generate_many([chat(OPENING, FIRST, "Again:", FIRST)] * 3, **SAMPLED)
        assert encode.call_count == TILES
        answer(engine, chat("Other words before it:", FIRST))
        assert encode.call_count == (TILES if sharing == "all" else 2 * TILES)


def test_the_rows_that_were_sent_longest_ago_make_room(engine):
    answer(engine, chat("a", FIRST))
    images = engine._loop.images
    [first] = images.encoded.values()
    images._recent_bytes = 2 * first.rows.nbytes
    third = FIRST.rotate(180)
    counts = []
    for opening, image in zip("bcdef", (SECOND, FIRST, third, FIRST, SECOND), strict=True):
        with counting_passes(engine) as encode:
            answer(engine, chat(opening, image))
        counts.append(encode.call_count)
    assert counts == [TILES, 0, TILES, 0, TILES]


def test_encoding_gets_only_so_far_ahead_of_the_steps(engine, monkeypatch):
    monkeypatch.setattr("gorgon.runtime.images.encoder._LEAD", 20)
    engine.internals.scheduler._rows = 1
    job, events = request(engine, chat(FIRST, SECOND))
    progress = []
    with counting_passes(engine) as encode:
        encode.side_effect = lambda _: progress.append(job.computed) or mock.DEFAULT
        engine.submit(job)
        output_of(events)
    assert progress[TILES] >= job.images[1].positions[0] - 20


def test_only_the_tiles_that_the_prefix_cache_lacks_are_encoded(engine):
    engine._loop.images._recent_bytes = 0
    answer(engine, chat(FIRST, "What?"))
    with counting_passes(engine) as encode:
        assert engine.generate(chat(FIRST, "Who?"), **SAMPLED).cached_tokens
    assert 0 < encode.call_count < TILES


def test_a_damaged_image_fails_only_its_own_request(engine):
    file = io.BytesIO()
    SECOND.save(file, "JPEG")
    damaged, failures = request(engine, chat(file.getvalue()[:-200]))
    sound, events = request(engine, chat(FIRST))
    engine.submit(damaged)
    engine.submit(sound)
    with pytest.raises(GorgonError, match="is damaged"):
        output_of(failures)
    assert output_of(events).token_ids == answer(engine, chat(FIRST))[0]


def test_steps_go_on_while_an_image_is_decoded_and_a_cancelled_one_is_never_encoded(engine):
    job, _ = request(engine, chat(OPENING, FIRST))
    [image] = job.images
    started = threading.Event()
    released = threading.Event()

    def slow_passes():
        started.set()
        released.wait(PATIENCE)
        yield from image.passes()

    job.images = (replace(image, passes=slow_passes),)
    scheduler = engine.internals.scheduler
    with counting_passes(engine) as encode:
        engine.submit(job)
        assert started.wait(PATIENCE)
        assert answer(engine, chat("Hi"))
        with mock.patch.object(scheduler, "next_batch", wraps=scheduler.next_batch) as next_batch:
            released.wait(0.1)
        assert next_batch.call_count < 5  # it sleeps
        job.cancelled = True
        assert answer(engine, chat("Hi"))
        released.set()
        assert answer(engine, chat("Hi"))
    assert not encode.called


def test_another_answer_streams_between_the_passes_and_is_not_charged_their_time(engine):
    stepper = engine.internals.stepper
    text, _ = request(engine, chat("Hi"), max_tokens=400)
    with_image, events = request(engine, chat(FIRST))
    lengths = []
    follows = []
    encode = stepper.library.encode
    start = stepper.start

    def watched_encode(encoder_pass):
        lengths.append(len(text.tokens))
        return encode(encoder_pass)

    def watched_start(batch):
        step = start(batch)
        if len(follows) < len(lengths):
            follows.append(step.follows)
        if len(text.tokens) > 100:  # so that it outlasts the image on any machine
            threading.Event().wait(0.1)
        return step

    with (
        mock.patch.object(stepper.library, "encode", watched_encode),
        mock.patch.object(stepper, "start", watched_start),
    ):
        engine.submit(text, with_image)
        output_of(events)
    assert len(set(lengths)) == TILES
    assert follows == [False] * TILES


def test_a_whole_image_beyond_the_library_s_limit_is_refused(saved):
    with load(saved(GEMMA3_WITH_IMAGES)[1]) as engine:
        job, _ = request(engine, chat(TALL, OPENING))
        job.images = (replace(job.images[0], positions=job.images[0].positions[0] + np.arange(17)),)
        with pytest.raises(GorgonError, match="an image has 17 rows and the model takes 16"):
            engine.submit(job)
