"""Every call of `run` is compared with the reference. What a test asserts beyond that pins the reference too."""

import itertools

import numpy as np
import pytest

from gorgon.formats.state import IMAGE_ROW, Capacity, Node, Place
from gorgon.formats.weights import PANEL
from gorgon.formats.weights.base import pad
from gorgon.tir_kernels.ops.maths import softmax
from gorgon.tir_kernels.ops.sampler import gumbel_noise, log_weights
from gorgon.tir_kernels.ops.sampling import Accept, Propose
from tests.support.numerics import assert_close, normal
from tests.tir_kernels.inputs import FILTERS, set_filters
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.steps import Entry, lay_out, lineage, random_tree

SIZE = 101
DRAFT_SIZE = 37
SLOTS = 32
CAPACITY = Capacity(sequences=SLOTS, rows=80, context=512, vocabulary=SIZE)
SMALL = Case(Accept(SIZE), propose=Propose(DRAFT_SIZE, shift=1), name=str(SIZE), capacity=CAPACITY)
# These take a GPU's block several turns, and the second is as large as a real one.
LARGE = [
    Case(Accept(size), propose=Propose(cut, 0), name=str(size), capacity=Capacity(6, 8, 64, size), slow=size > 10**5)
    for size, cut in ((2501, 2100), (152064, 32768))
]
HISTORY = 40
PROMPT = 25


@pytest.fixture
def sample(run, step):
    """Samples for one sequence per row of logits, and returns the tokens."""

    def sample(logits, position=0):
        count = lay_out(step, [Entry(slot, position) for slot in range(len(logits))])
        step.batch_samples[:] = 1
        run(logits=np.float32(logits))
        assert (step.accepted_count[:count] == 1).all()
        return step.accepted_tokens[:count, 0].tolist()

    return sample


@pytest.fixture
def descend(run, step):
    """Accepts a path of one tree, and returns its rows and its tokens."""

    def descend(parents, tokens, logits, position=0):
        lay_out(step, [Entry(0, position, 1, parents)])
        step.batch_samples[0] = 1
        step.row_token[: len(tokens)] = tokens
        run(logits=np.float32(logits))
        return step.accepted_path(0), step.accepted_tokens[0, : step.accepted_count[0]].tolist()

    return descend


def allow(step, allowed):
    """Writes the mask of each output."""
    words = np.packbits(pad(allowed, 1, 32), axis=1, bitorder="little").view(np.int32)
    step.token_mask[: len(words)] = words


@on(SMALL)
def test_greedy_takes_the_first_best(sample, rng):
    logits = normal(rng, SLOTS, SIZE).round() - 50
    logits[0, -1] = 0
    assert sample(logits) == logits.argmax(axis=1).tolist()


@on(SMALL, *LARGE)
@pytest.mark.parametrize("temperature", [0, 1e-30, 1])
@pytest.mark.parametrize("top_k", [0, 2])
def test_ties_and_logits_that_are_no_numbers(sample, step, op, rng, temperature, top_k):
    last = op.vocabulary - 1
    logits = normal(rng, 5, op.vocabulary)
    logits[[0, 3]] = np.nan
    logits[0, 40] = -5
    logits[1] = -np.inf
    logits[1, 17] = -1e9
    logits[2, last] = np.inf
    tied = [9, last // 3, last - 20]
    logits[4, tied] = 99
    set_filters(step, temperature, top_k, top_p=0.9)
    tokens = sample(logits)
    assert tokens[:3] == [40, 17, last]
    assert 0 <= tokens[3] <= last
    assert tokens[4] in (tied if temperature else tied[:1])


@on(SMALL)
@pytest.mark.parametrize("temperature", [0, 1e30])
def test_limit_and_mask_outrank_logits_and_biases(sample, step, rng, temperature):
    logits = normal(rng, SLOTS, SIZE)
    logits[:, 90:] = np.inf
    allowed = rng.random((SLOTS, SIZE)) < 0.2
    allow(step, allowed)
    step.masked[1:] = 1
    step.token_limit[0] = 90
    step.temperature[:] = temperature
    step.bias_count[:] = 2
    step.bias_ids[:, :2] = (31, 95)
    step.bias_values[:, :2] = 100
    allowed[0] = True
    allowed[:, 90:] = False
    assert allowed[np.arange(SLOTS), sample(logits)].all()


@on(SMALL)
@pytest.mark.parametrize("penalties", [(1.5, 0, 0), (1, 0.5, 0), (1, 0, 0.25), (0.8, -0.3, 0.7)])
def test_bias_and_penalties_count_ancestors_but_no_siblings(descend, step, penalties):
    """Each token's score at the last node is found by letting it win, and lose, by a hair against a bystander."""
    repetition, presence, frequency = penalties
    step.repetition_penalty[0] = repetition
    step.presence_penalty[0] = presence
    step.frequency_penalty[0] = frequency
    step.tokens[0, :8] = [1, 2, 2, 3, 3, 4, 4, 50]  # the last lies past the root
    step.prompt_length[0] = 4
    step.bias_count[0] = 2
    step.bias_ids[0, :3] = (4, 100, 9)
    step.bias_values[0, :3] = (2, -3, 5)
    bystander = 70
    times_generated = {1: 0, 2: 0, 3: 1, 4: 3, 5: 1}

    for token, logit in itertools.product([1, 2, 3, 4, 5, 6, 9, 50, 100], [1.0, -3.0]):
        score = logit + {4: 2, 100: -3}.get(token, 0)
        if token in times_generated:
            score = score / repetition if score > 0 else score * repetition
            score -= presence * (times_generated[token] > 0) + frequency * times_generated[token]
        for margin, winner in ((1e-4, bystander), (-1e-4, token)):
            logits = np.full((4, SIZE), -50.0)
            logits[0, 5] = 50
            logits[2, 4] = 50
            logits[3, [token, bystander]] = (logit, score + margin)
            assert descend((-1, 0, 0, 2), (4, 6, 5, 4), logits, position=6)[1] == [5, 4, winner]


def seed_that_draws(token, scores):
    """Returns a seed with which a token would win, at position 1, among the tokens that have scores."""
    tokens = np.arange(len(scores))
    seeds = (np.array([low, 0]) for low in itertools.count())
    return next(seed for seed in seeds if np.argmax(scores + gumbel_noise(seed, 1, tokens)) == token)


@on(SMALL)
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_edge_of_the_kept_set(sample, step, rng, filters):
    """The seeds favour the last token that stays, and the first that goes. Tokens that tie at the edge all stay."""
    set_filters(step, *filters)
    logits = normal(rng, 4, SIZE).repeat(2, axis=0)
    logits[:4] = (2 * logits[:4]).round() / 2
    lay_out(step, [Entry(slot, 0) for slot in range(len(logits))])
    favoured = []
    for slot, row in enumerate(logits):
        kept = np.isfinite(log_weights(step, slot, slot, row))
        falling = np.argsort(-row)
        last = min(kept.sum() - 1 + slot % 2, SIZE - 1)
        contenders = np.where(row >= row[falling[last]], row / step.temperature[slot], -np.inf)
        step.seed[slot] = seed_that_draws(falling[last], contenders)
        favoured.append((falling[last], kept[falling[last]]))
    for token, (favourite, stays) in zip(sample(logits), favoured, strict=True):
        assert (token == favourite) == stays


@pytest.fixture
def long_texts(step, op, rng):
    """Gives new logits for six sequences. Their texts hold the best tokens, some often, so that penalties matter."""
    step.token_limit[0] = op.vocabulary - 3
    step.prompt_length[:] = PROMPT
    step.seed[:] = rng.integers(-(2**31), 2**31, step.seed.shape)

    def new_logits():
        logits = normal(rng, 6, op.vocabulary) * 2
        step.tokens[:6, :HISTORY] = np.argsort(-logits[:, :-3])[:, rng.integers(30, size=HISTORY)]
        step.tokens[:6, 1:3] = IMAGE_ROW
        return logits

    return new_logits


@on(*LARGE)
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 50.0, "top_k": 7},
        {"temperature": 50.0, "top_k": 1500},
        {"temperature": 3.0, "top_p": 0.3},
        {"temperature": 3.0, "min_p": 0.4},
        {"temperature": 0.3, "top_k": 100, "top_p": 0.9, "repetition_penalty": 1.3},
        {"temperature": 9.0, "top_k": 40, "top_p": 0.5, "min_p": 0.7},
        {"temperature": 1.0, "top_p": 1e-9},
    ],
    ids=str,
)
def test_draws_from_a_large_vocabulary(sample, step, long_texts, settings):
    for name, value in settings.items():
        getattr(step, name)[:] = value
    for _ in range(4):
        sample(long_texts(), HISTORY - 1)


@on(*LARGE)
def test_greedy_with_masks_biases_and_penalties(sample, step, op, long_texts, rng):
    allow(step, rng.random((6, op.vocabulary)) < 0.5)
    step.masked[:] = 1
    step.presence_penalty[:] = 0.4
    step.frequency_penalty[:] = 0.3
    step.bias_count[:] = 51
    for slot in range(6):
        step.bias_ids[slot, :51] = [*rng.choice(op.vocabulary - 3, 50, replace=False), op.vocabulary - 1]
        step.bias_values[slot, :51] = [*[slot * 0.7] * 50, 100]
    sample(long_texts(), HISTORY - 1)


@on(*LARGE)
def test_logprobs_are_the_models_own(sample, step, long_texts):
    set_filters(step, temperature=0.8, top_k=5)
    step.repetition_penalty[:] = 1.3
    step.logprob_count[:] = (21, 21, 0, 1, 2, 129)
    sample(long_texts(), HISTORY - 1)
    assert step.top_logprobs[0, 0, :20].all()


@on(SMALL)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_tree_yields_the_tokens_of_plain_decoding(sample, descend, step, rng, temperature):
    step.temperature[:] = temperature
    step.nodes[0, :64, Node.SOURCES] = np.arange(64)
    lengths = set()
    for seed in range(8):
        step.seed[:] = seed
        parents = random_tree(rng, 64)
        logits = normal(rng, 64, SIZE)
        depths = np.array([len(lineage(parents, node)) for node in range(64)])
        plain = np.zeros(64, int)
        for depth in np.unique(depths):
            plain[depths == depth] = sample(logits[depths == depth], 9 + depth)

        tokens = [0] + [(plain[parent] + 1) % SIZE for parent in parents[1:]]
        path = [0]
        while (children := [node for node in range(64) if parents[node] == path[-1]]) and rng.random() < 0.9:
            path.append(int(rng.choice(children)))
            tokens[path[-1]] = plain[path[-2]]
        assert descend(parents, tokens, logits, 9) == (path, plain[path].tolist())
        assert step.accepted_sources[0, : len(path)].tolist() == [*path[1:], 0]
        lengths.add(len(path))
    assert max(lengths) > 3


@on(SMALL)
def test_a_batch_of_trees_with_logprobs(run, step, rng):
    """Only the roots and the drafts get logits, so rows and outputs differ."""
    entries = [Entry(5, 3, 4, random_tree(rng, 20)), Entry(0, 0, 6), Entry(2, 9, 2, random_tree(rng, 30))]
    rows = lay_out(step, entries)
    outputs = [row for entry in (0, 2) for row in (step.root_row[entry], *step.draft_rows(entry))]
    step.output_count[0] = len(outputs)
    step.output_row[: len(outputs)] = outputs
    step.output_entry[: len(outputs)] = [0] * 20 + [2] * 30
    step.root_output[:3] = (0, 19, 20)
    step.batch_samples[:3] = (1, 0, 1)
    step.row_token[:rows] = rng.integers(2, size=rows)
    step.logprob_count[[5, 2]] = (4, 1)
    step.temperature[2] = 0.7
    step.frequency_penalty[5] = 0.1
    step.masked[2] = 1
    allow(step, (rng.random((len(outputs), SIZE)) < 0.8) | (np.arange(SIZE) < 2))
    lengths = []
    for _ in range(6):
        run(logits=normal(rng, len(outputs), SIZE) + np.float32(np.arange(SIZE) < 2) * 8)
        lengths.append(step.accepted_count[[0, 2]])
    assert (np.max(lengths, axis=0) > 2).all()


@on(SMALL)
def test_a_path_ends_at_a_stop_id(descend, step):
    chain = ((-1, 0, 1, 2), (0, 7, 8, 9), np.eye(SIZE)[[7, 8, 9, 10]])
    step.stop_ids[0, :3] = (50, 8, 7)
    assert descend(*chain)[1] == [7, 8, 9, 10]
    step.stop_count[0] = 2
    assert descend(*chain)[1] == [7, 8]


@on(SMALL)
def test_sequences_that_do_not_sample_accept_nothing(run, sample, step, rng):
    logits = normal(rng, 5, SIZE)
    sample(logits)
    lay_out(step, [Entry(1, 0, 3), Entry(0, 0, 2)])
    step.batch_samples[0] = 0
    run(logits=logits)
    assert step.accepted_count[:2].tolist() == [0, 1]
    assert step.accepted_tokens[1, 0] == logits[4].argmax()


@on(SMALL)
@pytest.mark.parametrize("spread", [1, 3, 8])
def test_typical_acceptance_follows_medusas_rule(run, sample, step, rng, spread):
    step.temperature[:] = 0.9
    logits = normal(rng, 2, SIZE) * spread
    p = softmax(logits[0] / 0.9)
    expected = p > min(0.09, 0.3 * np.exp(p @ np.log(p)))
    expected[sample(logits[:1])] = True

    step.typical[:] = 1
    accepted = []
    for tokens in np.array_split(np.arange(SIZE), 4):
        rows = lay_out(step, [Entry(slot, 0, 1, (-1, 0)) for slot in range(len(tokens))])
        step.row_token[1:rows:2] = tokens
        run(logits=np.tile(logits, (len(tokens), 1)))
        accepted += (step.accepted_count[: len(tokens)] == 2).tolist()
    assert accepted == expected.tolist()


@on(SMALL)
@pytest.mark.parametrize("stem", [0, 14])
def test_typical_acceptance_prefers_depth_then_likelihood(descend, step, stem):
    step.temperature[0] = 1
    step.typical[0] = 1
    logits = np.full((stem + 6, SIZE), -50.0)
    logits[:, :3] = (0.4, 0.2, 0)
    parents = (*range(-1, stem), *(stem + node for node in (0, 0, 0, 2, 3)))
    path, _ = descend(parents, [0] * stem + [0, 0, 2, 1, 1, 1], logits)
    assert path[stem:] == [stem, stem + 3, stem + 5]


@on(SMALL)
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("penalty", "sign"), [(1e-3, 1), (1e3, -1)])
def test_an_extreme_penalty_still_yields_an_allowed_token(sample, step, temperature, penalty, sign):
    step.temperature[0] = temperature
    step.repetition_penalty[0] = penalty
    step.tokens[0, 0] = 5
    step.masked[0] = 1
    step.token_mask[0, 0] = 1 << 5
    assert sample(np.full((1, SIZE), sign * np.inf)) == [5]


@pytest.fixture
def vocabulary(rng):
    """The target's id for each of the drafter's logits."""
    return rng.permutation(SIZE)[:DRAFT_SIZE].astype(np.int32)


@on(SMALL)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_propose_ranks_allowed_tokens(run, step, vocabulary, rng, temperature):
    logits = normal(rng, 3, DRAFT_SIZE)
    logits[0, 3] = np.inf
    logits[1, 6:] = np.nan
    logits[2] = np.nan
    lay_out(step, [Entry(4, 7, 2), Entry(1, 0)])
    step.output_row[:3] = (2, 0, 1)
    step.seed[:, 1] = np.arange(SLOTS)
    step.temperature[:] = temperature
    step.proposals[0] = 16
    step.token_limit[0] = 80
    result = run("propose", logits=logits, vocabulary=pad(vocabulary, PANEL))

    scores = np.where((vocabulary < 80) & np.isfinite(logits), logits, -np.inf)
    assert (result["proposed"] >= 0).sum(axis=1).tolist() == np.minimum(np.isfinite(scores).sum(axis=1), 16).tolist()
    if temperature == 0:
        order = np.argsort(-scores)[:, :16]
        usable = np.take_along_axis(scores, order, axis=1) > -np.inf
        assert np.array_equal(result["proposed"], np.where(usable, vocabulary[order], -1))
        assert_close(result["probabilities"][:2], np.take_along_axis(softmax(1.5 * scores[:2]), order[:2], axis=1))


@on(SMALL)
def test_a_perfect_drafter_foresees_the_draw(run, sample, step, vocabulary, rng):
    step.proposals[0] = 1
    step.temperature[:] = 0.8
    step.seed[:, 0] = np.arange(SLOTS)
    logits = normal(rng, SLOTS, DRAFT_SIZE)
    full = np.full((SLOTS, SIZE), -np.inf)
    full[:, vocabulary] = logits
    drawn = sample(full, position=20)

    step.row_place[:, Place.POSITION] -= 1  # the drafter lags by one
    result = run("propose", logits=logits, vocabulary=pad(vocabulary, PANEL))
    assert result["proposed"][:, 0].tolist() == drawn


@on(SMALL, *LARGE)
@pytest.mark.parametrize("adjusted", [False, True], ids=["plain", "adjusted"])
@pytest.mark.parametrize("filters", [(0, 2, 1, 0), (0.005, 2, 1, 0), *FILTERS], ids=str)
def test_a_perfect_drafter_foresees_the_draw_under_any_settings(run, step, case, op, rng, filters, adjusted):
    """The target draws at a tree's last node. The drafter's rows have no parents, and may lag by one."""
    propose = case.operator(Propose)
    vocabulary = rng.permutation(op.vocabulary)[: propose.size].astype(np.int32)
    logits = normal(rng, 4, propose.size) * 2
    best = vocabulary[np.argsort(-logits[3])]
    missing = np.setdiff1d(np.arange(op.vocabulary), vocabulary)
    parents, tokens = (-1, 0, 0, 2), [best[0], best[1], best[2], best[0]]
    logits[0, vocabulary == tokens[2]] = logits[2, vocabulary == tokens[3]] = 200
    full = np.full((4, op.vocabulary), -np.inf, np.float32)
    full[:, vocabulary] = logits
    set_filters(step, *filters)
    step.proposals[0] = 5
    step.tokens[0, :7] = [best[3], missing[0], best[4], best[5], missing[1], best[0], best[6]]  # the root is at 5
    step.nodes[0, :4, Node.TOKEN] = tokens
    step.nodes[0, :4, Node.PARENT] = parents
    if adjusted:
        step.prompt_length[0] = 3
        step.repetition_penalty[0], step.presence_penalty[0], step.frequency_penalty[0] = 1.2, 0.3, 0.4
        step.bias_count[0] = 3
        step.bias_ids[0, :3] = (missing[2], best[9], best[1])
        step.bias_values[0, :3] = (50, 2, -0.5)

    for seed in range(3):
        step.seed[0] = seed
        rows = lay_out(step, [Entry(0, 5, 1, parents)])
        step.batch_samples[0] = 1
        step.row_token[:rows] = tokens
        run(logits=full)
        assert step.accepted_path(0)[:3] == [0, 2, 3]
        drawn = step.accepted_tokens[0, 2]

        step.row_parent[:] = -1
        step.row_place[:rows, [Place.POSITION, Place.SHARED]] -= propose.shift
        proposed = run("propose", logits=logits, vocabulary=pad(vocabulary, PANEL))["proposed"]
        assert proposed[3, 0] == drawn
        assert (proposed[3, :5] >= 0).all()  # also where the filters keep fewer


@on(SMALL)
def test_propose_filters_rows_with_few_or_no_usable_logits(run, step, vocabulary, rng):
    logits = normal(rng, 3, DRAFT_SIZE)
    logits[0, 2:] = np.nan
    logits[1] = np.nan
    logits[2, 0] = 3e38
    lay_out(step, [Entry(slot, 0) for slot in range(3)])
    set_filters(step, 0.8, 5, 0.9, 0.01)
    step.repetition_penalty[2] = 0.1
    step.tokens[2, :2] = vocabulary[0]
    step.proposals[0] = 4
    proposed = run("propose", logits=logits, vocabulary=pad(vocabulary, PANEL))["proposed"]
    assert (proposed[:, :4] >= 0).sum(axis=1).tolist() == [2, 0, 4]
