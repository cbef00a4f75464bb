import numpy as np
import pytest

from gorgon.formats.state import Capacity, Node, Place
from gorgon.tir_kernels.dsl.maths import LOWEST
from gorgon.tir_kernels.ops.sampling import Accept, Propose
from tests.tir_kernels.harness import Library, Loop, assert_close, lay_out, lineage, normal, random_tree, softmax

SIZE, DRAFT_SIZE, SLOTS = 101, 37, 32
CAPACITY = Capacity(SLOTS, 80, 512, SIZE)


@pytest.fixture(scope="module")
def run(isa):
    return Library(isa, {"accept": Accept(SIZE), "propose": Propose(DRAFT_SIZE, 1)}, CAPACITY)


@pytest.fixture
def s():
    return Loop(CAPACITY)


def sample(run, s, logits, position=0):
    """One sequence per row of logits. Returns the tokens and the scores that they were chosen from."""
    count = lay_out(s, [(slot, position, 1, [-1]) for slot in range(len(logits))])
    s.batch_samples[:] = 1
    work = run("accept", s, sequences=count, logits=np.float32(logits))
    assert (s.accepted_count[:count] == 1).all()
    return s.accepted_tokens[:count, 0].tolist(), work[:, 0, :SIZE]


def descend(run, s, parents, tokens, logits, position=0):
    lay_out(s, [(0, position, 1, parents)])
    s.batch_samples[0], s.row_token[: len(tokens)] = 1, tokens
    run("accept", s, sequences=1, logits=np.float32(logits))
    return s.accepted_rows[0, : s.accepted_count[0]].tolist(), s.accepted_tokens[0, : s.accepted_count[0]].tolist()


def target(logits, temperature, top_k, top_p, min_p):
    p = softmax(logits.astype(float) / temperature)
    if top_k:
        p = p * (p >= np.sort(p)[-min(top_k, SIZE)])
    if top_p < 1:
        ordered = np.sort(p)[::-1]
        p = p * (p >= ordered[np.searchsorted(ordered.cumsum(), top_p * p.sum())])
    p = p * (p >= min_p * p.max())
    return p / p.sum()


def test_greedy_takes_the_first_best(run, s, rng):
    logits = normal(rng, SLOTS, SIZE).round() - 50
    logits[0, -1] = 0
    assert sample(run, s, logits)[0] == logits.argmax(1).tolist()


@pytest.mark.parametrize("temperature", [0, 1e-30, 1])
def test_logits_that_are_no_numbers(run, s, temperature):
    logits = np.full((4, SIZE), np.nan)
    logits[0, 40], logits[1], logits[2], logits[2, 100] = -5, -np.inf, 0, np.inf
    logits[1, 17] = -1e9
    s.temperature[:], s.top_p[:] = temperature, 0.9
    tokens, _ = sample(run, s, logits)
    assert tokens[:3] == [40, 17, 100]
    assert 0 <= tokens[3] < SIZE


@pytest.mark.parametrize("temperature", [0, 1e30])
def test_limit_and_mask_outrank_logits_and_biases(run, s, rng, temperature):
    logits, allowed = normal(rng, SLOTS, SIZE), rng.random((SLOTS, 128)) < 0.2
    logits[:, 90:] = np.inf
    s.temperature[:], s.token_limit[0], s.masked[1:] = temperature, 90, 1
    s.token_mask[:SLOTS] = np.packbits(allowed, 1, bitorder="little").view(np.int32)
    s.bias_count[:], s.bias_ids[:, :2], s.bias_values[:, :2] = 2, (31, 95), 100
    allowed[0], allowed[:, 90:] = True, False
    tokens, scores = sample(run, s, logits)
    assert np.array_equal(scores > LOWEST, allowed[:, :SIZE])
    assert allowed[np.arange(SLOTS), tokens].all()


@pytest.mark.parametrize("settings", [(1.5, 0, 0), (1, 0.5, 0), (1, 0, 0.25), (0.8, -0.3, 0.7)])
def test_bias_and_penalties_count_ancestors_but_no_siblings(run, s, rng, settings):
    s.repetition_penalty[0], s.presence_penalty[0], s.frequency_penalty[0] = repetition, presence, frequency = settings
    s.tokens[0, :8], s.prompt_length[0] = [1, 2, 2, 3, 3, 4, 4, 50], 4
    s.bias_count[0], s.bias_ids[0, :3], s.bias_values[0, :3] = 2, (4, 100, 9), (2, -3, 5)
    logits = normal(rng, 4, SIZE)
    logits[0, 5] = logits[2, 4] = 50
    lay_out(s, [(0, 6, 1, [-1, 0, 0, 2])])
    s.batch_samples[0], s.row_token[:4] = 1, (4, 6, 5, 4)
    scores = run("accept", s, sequences=1, logits=logits)[0, 0, :SIZE]
    expected, seen, counts = logits[3].copy(), [1, 2, 3, 4, 5], np.bincount([3, 4, 4, 5, 4], minlength=SIZE)
    expected[[4, 100]] += 2, -3
    expected[seen] *= np.where(expected[seen] > 0, 1 / repetition, repetition)
    assert_close(scores, expected - presence * (counts > 0) - frequency * counts)


FILTERS = [(1, 0, 1, 0), (0.7, 10, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.1), (2, 30, 0.9, 0.3)]


@pytest.mark.parametrize("settings", [*FILTERS, (1, 1, 1, 0), (1, 500, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)])
def test_the_kept_set(run, s, rng, settings):
    s.temperature[:], s.top_k[:], s.top_p[:], s.min_p[:] = settings
    logits = normal(rng, SLOTS, SIZE) * 2
    logits[::2] = logits[::2].round()  # ties at a threshold stay
    _, scores = sample(run, s, logits)
    expected = np.array([target(row, *settings) for row in logits])
    assert np.array_equal(scores > LOWEST, expected > 0)
    assert_close(softmax(scores.astype(float)), expected)


@pytest.mark.parametrize("settings", [FILTERS[0], FILTERS[-1]])
def test_draws_follow_the_target_distribution(run, s, rng, settings):
    s.temperature[:], s.top_k[:], s.top_p[:], s.min_p[:] = settings
    s.seed[:, 0], s.seed[:, 1] = np.divmod(np.arange(SLOTS), 6)  # nearby seeds and positions must look independent
    logits = normal(rng, SIZE) * 1.2
    draws = [sample(run, s, [logits] * SLOTS, position)[0] for position in range(500)]
    counts, expected = np.bincount(np.ravel(draws), minlength=SIZE), target(logits, *settings) * np.size(draws)
    kept = expected > 0
    assert not counts[~kept].any()
    freedom = kept.sum() - 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4.5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_tree_yields_the_tokens_of_plain_decoding(run, s, rng, temperature):
    s.temperature[0], lengths = temperature, set()
    for seed in range(8):
        s.seed[0], parents, logits = seed, random_tree(rng, 64), normal(rng, 64, SIZE)
        plain = [sample(run, s, logits[[node]], 9 + len(lineage(parents, node)))[0][0] for node in range(64)]
        tokens, path = [0] + [(plain[parent] + 1) % SIZE for parent in parents[1:]], [0]
        while (children := [node for node in range(64) if parents[node] == path[-1]]) and rng.random() < 0.9:
            path.append(int(rng.choice(children)))
            tokens[path[-1]] = plain[path[-2]]
        s.nodes[0, :64, Node.SOURCES] = np.arange(64)
        assert descend(run, s, parents, tokens, logits, 9) == (path, [plain[node] for node in path])
        assert s.accepted_sources[0, : len(path)].tolist() == [*path[1:], 0]
        lengths.add(len(path))
    assert max(lengths) > 3


def test_a_path_ends_at_a_stop_id(run, s):
    chain = [-1, 0, 1, 2], [0, 7, 8, 9], np.eye(SIZE)[[7, 8, 9, 10]]
    s.stop_ids[0, :3] = 50, 8, 7
    assert descend(run, s, *chain)[1] == [7, 8, 9, 10]
    s.stop_count[0] = 2
    assert descend(run, s, *chain)[1] == [7, 8]


def test_sequences_that_do_not_sample_accept_nothing(run, s, rng):
    lay_out(s, [(1, 0, 3, [-1]), (0, 0, 2, [-1])])
    s.batch_samples[1], s.accepted_count[:2], logits = 1, 9, normal(rng, 5, SIZE)
    with run.threads(3):
        run("accept", s, sequences=2, logits=logits)
    assert (s.accepted_count[:2].tolist(), s.accepted_tokens[1, 0]) == ([0, 1], logits[4].argmax())


@pytest.mark.parametrize("spread", [1, 3, 8])
def test_typical_acceptance_follows_medusas_rule(run, s, rng, spread):
    s.temperature[0], logits = 0.9, normal(rng, 2, SIZE) * spread
    p = softmax(logits[0].astype(float) / 0.9)
    expected = p > min(0.09, 0.3 * np.exp(p @ np.log(p)))
    expected[sample(run, s, logits[:1])[0]] = True
    s.typical[0] = 1
    assert [len(descend(run, s, [-1, 0], [0, token], logits)[0]) == 2 for token in range(SIZE)] == expected.tolist()


@pytest.mark.parametrize("stem", [0, 14])
def test_typical_acceptance_prefers_depth_then_likelihood(run, s, stem):
    s.temperature[0], s.typical[0], logits = 1, 1, np.full((stem + 6, SIZE), -50.0)
    logits[:, :3] = 0.4, 0.2, 0
    parents = [*range(-1, stem), *(stem + node for node in (0, 0, 0, 2, 3))]
    path, _ = descend(run, s, parents, [0] * stem + [0, 0, 2, 1, 1, 1], logits)
    assert path[stem:] == [stem, stem + 3, stem + 5]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("penalty", "sign"), [(1e-3, 1), (1e3, -1)])
def test_an_extreme_penalty_still_yields_an_allowed_token(run, s, temperature, penalty, sign):
    s.temperature[0], s.repetition_penalty[0], s.tokens[0, 0] = temperature, penalty, 5
    s.masked[0], s.token_mask[0, 0] = 1, 1 << 5
    assert sample(run, s, np.full((1, SIZE), sign * np.inf))[0] == [5]


def draft(run, s, rng, logits):
    vocabulary = np.zeros(48, np.int32)
    vocabulary[:DRAFT_SIZE] = rng.permutation(SIZE)[:DRAFT_SIZE]
    s.output_row[: len(logits)] = np.arange(len(logits))
    proposed, probabilities, _ = run("propose", s, outputs=len(logits), logits=logits, vocabulary=vocabulary)
    return vocabulary[:DRAFT_SIZE], proposed, probabilities


def test_propose_ranks_allowed_tokens(run, s, rng):
    s.proposals[0], s.token_limit[0], logits = 16, 80, normal(rng, 3, DRAFT_SIZE)
    logits[1, 6:], logits[2] = np.nan, np.nan
    vocabulary, proposed, probabilities = draft(run, s, rng, logits)
    scores = np.where((vocabulary < 80) & np.isfinite(logits), logits, -np.inf)
    order = np.argsort(-scores)[:, :16]
    assert np.array_equal(proposed, np.where(np.take_along_axis(scores, order, 1) > -np.inf, vocabulary[order], -1))
    assert_close(probabilities[:2], np.take_along_axis(softmax(1.5 * scores[:2]), order[:2], 1))


def test_a_perfect_drafter_foresees_the_draw(run, s, rng):
    s.proposals[0], s.temperature[:], s.seed[:, 0], logits = 1, 0.8, np.arange(SLOTS), normal(rng, SLOTS, DRAFT_SIZE)
    s.row_place[:SLOTS, Place.SLOT], s.row_place[:SLOTS, Place.POSITION] = np.arange(SLOTS), 19  # it lags by one
    vocabulary, proposed, _ = draft(run, s, rng, logits)
    full = np.full((SLOTS, SIZE), -np.inf)
    full[:, vocabulary] = logits
    assert sample(run, s, full, 20)[0] == proposed[:, 0].tolist()
