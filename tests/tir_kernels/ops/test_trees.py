"""The draft stage, and the features that a drafter hands down its trees.

Every call of `run` is compared with the reference. What a test asserts beyond that pins the reference too.
"""

import numpy as np
import pytest

from gorgon.formats.state import IMAGE_ROW, MAX_CHILDREN, MAX_DEPTH, MAX_NODES, PAGE, Capacity, Node, NodeSource, Place
from gorgon.tir_kernels.ops.drafting import FollowAccepted, KeepRootFeatures, LoadFeatures, PlaceNodes, StoreFeatures
from gorgon.tir_kernels.ops.trees import Choose, Grow, Plant, RecordAccepted
from tests.support.numerics import assert_close, normal
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.steps import Entry, lay_out, lineage, neutral_step, random_tree, used_place

CAPACITY = Capacity(sequences=10, rows=140, context=256, vocabulary=1000)
SLOTS = (2, 0, 1, 9, 8, 7, 6, 5, 4, 3)  # by entry
WIDTH = 21
STAGE = Case(
    plant=Plant(shift=1),
    grow=Grow(shift=1),
    choose=Choose(),
    record=RecordAccepted(),
    follow=FollowAccepted(),
    keep=KeepRootFeatures(WIDTH),
    load=LoadFeatures(WIDTH),
    store=StoreFeatures(WIDTH),
    **{f"at_{view}": PlaceNodes(view) for view in ("root", "text", "own")},
    name="stage",
    capacity=CAPACITY,
)
pytestmark = [on(STAGE)]


class Stage:
    def __init__(self, run, step):
        self._run = run
        self._step = step

    def run(self, name, **inputs):
        return self._run(name, atol=1e-7, **inputs)

    def begin(self, texts, budget=PAGE - 1):
        """Sets up sequences that are about to decode."""
        step = self._step
        step.sequences = len(texts)
        step.batch_slot[:] = SLOTS
        step.batch_chain[:] = 1
        step.batch_outputs[:] = 1
        step.batch_samples[:] = 1
        step.batch_budget[:] = budget
        step.batch_draft_start[:] = -1
        for entry, text in enumerate(texts):
            step.tokens[SLOTS[entry], : len(text)] = text
            step.batch_start[entry] = len(text) - 1

    def hint(self, entry, parents):
        """Node n gets the token 500 + n."""
        self._step.batch_hint_count[entry] = len(parents) - 1
        for node in range(1, len(parents)):
            self._step.batch_hints[entry, node - 1] = (500 + node, parents[node])

    def draft(self, levels, odds, width=8):
        """Runs a drafter whose proposal of rank r is token 100 + r. Returns each node's chance by its path."""
        step = self._step
        step.batch_draft_start[:] = step.batch_start
        step.beam_width[0] = width
        step.proposals[0] = len(odds(0))
        self.run("plant")
        chances = {}
        for step.level in range(levels):
            proposed = np.tile(np.arange(100, 100 + MAX_CHILDREN, dtype=np.int32), (step.outputs, 1))
            probabilities = np.zeros(proposed.shape, np.float32)
            for output, path in enumerate(self.output_paths()):
                for rank, probability in enumerate(odds(step.level)):
                    probabilities[output, rank] = probability
                    chances[(*path, 100 + rank)] = chances.get(path, 1) * probability
            self.run("grow", proposed=proposed, probabilities=probabilities)
        return chances

    def output_paths(self):
        """Returns the path of each output of the drafter's pass: its entry, then its tokens from below the root."""
        step = self._step
        paths = []
        for row, entry in zip(step.output_row[: step.outputs], step.output_entry, strict=False):
            nodes = lineage(step.nodes[entry, :, Node.PARENT], step.row_node[row])
            paths.append((entry, *step.nodes[entry, nodes, Node.TOKEN]))
        return paths

    def choose(self):
        """Checks the rows against `lay_out`, and returns the paths of the chosen nodes."""
        step = self._step
        self.run("choose")
        entries = []
        paths = []
        for entry in range(step.sequences):
            root = step.root_row[entry]
            parents = (-1, *(step.row_parent[step.draft_rows(entry)] - root))
            entries.append(Entry(SLOTS[entry], step.batch_start[entry], step.batch_chain[entry], parents))
            paths += [
                (entry, *step.row_token[root + np.array(lineage(parents, node))]) for node in range(1, len(parents))
            ]

        expected = neutral_step(CAPACITY)
        assert step.rows == lay_out(expected, entries)
        for row in range(step.rows):
            assert used_place(step.row_place[row]) == used_place(expected.row_place[row])
        tiles = expected.tile_count[0]
        assert step.tile_count[0] == tiles
        assert np.array_equal(step.tile_start[: tiles + 1], expected.tile_start[: tiles + 1])
        return paths

    def accept(self, entry, rows, tokens):
        self._step.accepted_count[entry] = len(rows)
        self._step.accepted_rows[entry, : len(rows)] = rows
        self._step.accepted_tokens[entry, : len(rows)] = tokens


@pytest.fixture
def stage(run, step):
    return Stage(run, step)


def test_prompts_and_hints_are_laid_out(stage, step, rng):
    stage.begin([range(70), range(10, 15), range(20, 29)])
    step.batch_start[:3] = (0, 2, 8)
    step.batch_chain[:3] = (70, 3, 1)
    step.batch_outputs[:3] = (2, 0, 1)
    step.batch_budget[1] = 0
    parents = random_tree(rng, 40)
    stage.hint(2, parents)
    stage.run("plant")
    assert step.rows == 0
    assert stage.choose() == [(2, *(500 + each for each in lineage(parents, node))) for node in range(1, 40)]
    assert step.row_token[:74].tolist() == [*range(70), 12, 13, 14, 28]
    assert step.output_row[: step.outputs].tolist() == [68, 69, *range(73, 113)]
    assert step.output_entry[:42].tolist() == [0, 0] + [2] * 40
    assert step.root_output[[0, 2]].tolist() == [1, 2]


@pytest.mark.parametrize(("budget", "room", "depth"), [(63, 99, MAX_DEPTH), (5, 99, 5), (63, 4, 3), (63, 1, 0)])
@pytest.mark.parametrize("source", ["hints", "lookup", "drafter"])
def test_depth_is_limited(stage, step, source, budget, room, depth):
    stage.begin([[1, 2, 3] * 10], budget)
    step.length_limit[SLOTS[0]] = 30 + room
    step.use_lookup[0] = source == "lookup"
    stage.hint(0, range(-1, 30) if source == "hints" else [-1])
    stage.draft(20 if source == "drafter" else 0, lambda _: [0.9])
    assert [len(path) - 1 for path in stage.choose()] == list(range(1, depth + 1))


def continuation(history, drafted):
    text = history + drafted
    matches = [
        (length, end)
        for end in range(1, len(history))
        for length in range(1, min(end, 16) + 1)
        if history[end - length : end] == text[-length:]
    ]
    return history[max(matches)[1]] if matches else None


def test_lookup_continues_the_longest_then_latest_match(stage, step, rng):
    step.use_lookup[0] = 1
    texts = [rng.integers(alphabet, size=size).tolist() for alphabet in (2, 4, 40) for size in (1, 2, 5, 30, 200)]
    for text in [*texts, [*range(20), 7, *range(2, 20), 8, *range(20)]]:
        drafted = []
        while len(drafted) < 8 and (token := continuation(text, drafted)) is not None:
            drafted.append(token)
        stage.begin([text], budget=8)
        stage.run("plant")
        assert stage.choose() == [(0, *drafted[: depth + 1]) for depth in range(len(drafted))]


def test_lookup_never_proposes_an_image_s_row(stage, step):
    step.use_lookup[0] = 1
    for text, drafted in [([5, IMAGE_ROW, 7, 5], []), ([5, 6, 4, 5, IMAGE_ROW, 4, 5], [(0, 6)])]:
        stage.begin([text], budget=1)
        stage.run("plant")
        assert stage.choose() == drafted


def test_lookup_and_the_drafter_share_a_node(stage, step):
    stage.begin([[5, 101, 5], [5, 9, 5]])
    step.use_lookup[0] = 1
    stage.draft(1, lambda _: [0.5, 0.25])

    def tokens_and_sources(entry):
        return step.nodes[entry, 1 : step.node_count[entry]][:, [Node.TOKEN, Node.SOURCES]].tolist()

    assert tokens_and_sources(0) == [[100, NodeSource.DRAFTER], [101, NodeSource.DRAFTER | NodeSource.LOOKUP]]
    assert tokens_and_sources(1) == [[100, NodeSource.DRAFTER], [101, NodeSource.DRAFTER], [9, NodeSource.LOOKUP]]
    assert step.node_score[0, 2] > 0.25 > step.node_score[1, 2]


@pytest.mark.parametrize(("price", "floor"), [(0, 0), (0, 0.1), (0.05, 0), (2, 0)])
def test_choose_takes_the_likeliest_nodes_that_pay(stage, step, rng, price, floor):
    budgets = (7, 200, 20)
    stage.begin([range(9), range(64), range(3)])
    step.batch_budget[:3] = budgets
    step.node_floor[0] = floor
    step.row_price[:] = np.arange(CAPACITY.rows + 1) * price
    chances = stage.draft(4, lambda _: rng.dirichlet(np.ones(5))[:4])
    expected = []
    for entry, budget in enumerate(budgets):
        paying = [path for path, chance in chances.items() if path[0] == entry and chance > max(price, floor)]
        expected += sorted(paying, key=chances.get, reverse=True)[: min(budget, PAGE - 1)]
    assert stage.choose() == expected


def test_choose_fills_rows_that_cost_nothing_more(stage, step):
    stage.begin([range(9)])
    step.row_price[:] = (np.arange(CAPACITY.rows + 1) + 3) // 4 * 0.5
    stage.draft(1, lambda _: [0.3, 0.2, 0.19, 0.18, 0.17, 0.16, 0.15, 0.14, 0.13])
    assert len(stage.choose()) == 7


def test_nodes_and_rows_stop_at_their_capacity(stage, step):
    stage.begin([range(9)] * 3, budget=MAX_NODES)
    stage.draft(5, lambda _: [0.06] * MAX_CHILDREN, width=64)
    assert step.node_count[:3].tolist() == [MAX_NODES] * 3
    assert len(stage.choose()) == CAPACITY.rows - 3


@pytest.mark.parametrize(("budget", "expanded"), [(2, 0), (3, 1), (5, 4)])
def test_nodes_whose_children_could_not_be_chosen_are_not_expanded(stage, step, budget, expanded):
    stage.begin([range(9)], budget)
    stage.draft(1, lambda _: [0.5, 0.32, 0.2, 0.15])
    assert step.outputs == expanded


def test_a_drafter_that_misses_loses_trust_in_every_bucket(stage, step):
    stage.begin([range(9)])
    for _ in range(5):
        stage.draft(1, lambda _: [0.6])
        stage.choose()
        stage.accept(0, rows=[0], tokens=[7])
        stage.run("record")
    stage.draft(1, lambda _: [0.2])
    assert step.node_score[0, 1] < 0.02


def test_a_fixed_tree_ignores_scores_and_the_beam(stage, step):
    stage.begin([[1, 2, 1]])
    step.use_lookup[0] = 1
    step.choice_count[SLOTS[0]] = 6
    step.choices[SLOTS[0], 1:6] = [(0, 0), (0, 2), (1, 1), (2, 0), (4, 2)]
    stage.draft(4, lambda _: [0.9, 1e-3, 1e-6], width=1)
    assert sorted(stage.choose()) == [(0, 100), (0, 100, 101), (0, 102), (0, 102, 100), (0, 102, 100, 102)]


def test_the_drafter_runs_on_the_best_of_each_level(stage, step):
    stage.begin([range(9)])
    step.beam_floor[0] = 0.1
    stage.draft(0, lambda _: [0.5])
    assert step.rows == 1
    assert step.row_token[0] == 8
    assert used_place(step.row_place[0]) == [2, 7, 7, 8]

    stage.draft(2, lambda level: [[0.3, 0.5, 0.15], [0.1, 0.6, 0.1]][level], width=2)
    assert stage.output_paths() == [(0, 101, 101), (0, 100, 101)]
    assert [used_place(place) for place in step.row_place[: step.rows]] == [[2, 9, 10, 8, 8, 10], [2, 9, 11, 8, 9, 11]]
    assert_close([step.beam_mass[0], step.draft_gain[0]], [0.48, 0.64])

    stage.draft(1, lambda _: [0.5, 0.05])
    assert step.rows == 1


def test_calibration_learns_the_true_rate(stage, step):
    stage.begin([range(9)])
    for token in [100, 101, 101, 7] * 50:
        stage.draft(1, lambda _: [0.9, 0.3])
        stage.choose()
        stage.accept(0, rows=[0], tokens=[token])
        stage.run("record")
    assert_close(step.node_score[0, 1:3], [0.25, 0.5], 0.04)


def test_commit_records_the_path_and_pairs_rows_with_their_next_token(stage, step):
    stage.begin([range(9), range(20, 25)])
    step.batch_start[1] = 1  # part of a prompt
    step.batch_chain[1] = 3
    stage.hint(0, [-1, 0, 0, 1, 2])
    stage.run("plant")
    stage.choose()
    stage.accept(0, rows=[0, 2, 4], tokens=[502, 504, 77])
    expected = step.tokens.copy()
    expected[SLOTS[0], 9:12] = (502, 504, 77)
    stage.run("record")
    assert np.array_equal(step.tokens, expected)
    assert step.calibration.sum(axis=0).tolist() == [2, 3]  # node 3's outcome stays unknown

    stage.run("follow")
    assert step.row_place[:8, Place.CELL].tolist() == [8, -1, 9, -1, 10, 1, 2, 3]
    assert step.row_token[[0, 2, 4, 5, 6, 7]].tolist() == [502, 504, 77, 22, 23, 24]


def test_each_row_loads_the_feature_that_its_parent_stored(stage, step, rng):
    stage.begin([range(9), range(5), range(7)])
    step.batch_chain[:3] = (4, 2, 2)
    stage.run("plant")
    stage.choose()
    stage.accept(0, rows=[0, 3], tokens=0)
    stage.accept(2, rows=[6], tokens=0)
    x = normal(rng, 8, WIDTH)
    stage.run("keep", x=x, features=np.zeros((CAPACITY.sequences, 1 + PAGE, WIDTH), np.float32))

    step.batch_chain[:] = 1
    left = {(0,): x[3], (1,): np.zeros(WIDTH), (2,): x[6]}  # by the path of the node that will load it
    for levels in range(4):
        stage.draft(levels, lambda _: [0.3, 0.5, 0.1], width=3)
        paths = stage.output_paths()
        assert np.array_equal(stage.run("load")["result"], [left[path] for path in paths])
        x = normal(rng, step.rows, WIDTH)
        stage.run("store", x=x)
        left |= {(*path, token): feature for path, feature in zip(paths, x, strict=True) for token in (100, 101, 102)}


def test_rows_stand_at_their_root_then_at_the_text_s_end_and_then_where_they_were(stage, step):
    stage.begin([range(9), range(5)])
    stage.draft(2, lambda _: [0.3, 0.5, 0.1], width=3)
    places = step.row_place[: step.rows].copy()
    for view, positions in {"root": {8, 4}, "text": {7, 3}, "own": {9, 5}}.items():
        stage.run(f"at_{view}")
        assert set(step.row_place[: step.rows, Place.POSITION]) == positions
    assert np.array_equal(step.row_place[: step.rows], places)


@pytest.mark.parametrize("sequences", [2, 10])  # a GPU's threads divide the nodes of few, and else the sequences
def test_random_steps_with_every_source_of_drafts(stage, step, rng, sequences):
    """The texts are made of the drafter's tokens, so lookup both agrees with it and overrules it."""
    texts = [rng.integers(100, 105, rng.integers(1, 40)).tolist() for _ in range(sequences)]
    step.use_lookup[0] = 1
    step.temperature[:] = rng.integers(2, size=CAPACITY.sequences)
    step.node_floor[0] = 0.02
    step.beam_floor[0] = 0.05
    step.row_price[:] = np.cumsum(rng.random(CAPACITY.rows + 1) * 0.15)
    for _ in range(8):
        stage.begin(texts, budget=rng.integers(0, 20, CAPACITY.sequences))
        stage.draft(rng.integers(4), lambda _: rng.dirichlet(np.ones(4) / 2)[:3], width=3)
        stage.choose()
        for entry, text in enumerate(texts):
            rows = [step.root_row[entry]]
            while (children := step.children(entry, rows[-1])) and rng.random() < 0.8:
                rows.append(rng.choice(children))
            tokens = [*step.row_token[rows[1:]], rng.integers(100, 105)]
            stage.accept(entry, rows, tokens)
            text += tokens
        stage.run("record")
        stage.run("follow")
    assert np.count_nonzero(step.calibration[:, 0]) > 5
