import numpy as np
import pytest

from gorgon.formats.state import MAX_CHILDREN, MAX_DEPTH, MAX_NODES, PAGE, Capacity, Node, Place
from gorgon.tir_kernels.ops.drafting import FollowAccepted, KeepRootFeatures, LoadFeatures, StoreFeatures
from gorgon.tir_kernels.ops.trees import Choose, Grow, Plant, RecordAccepted
from tests.tir_kernels.harness import Library, Loop, assert_close, lay_out, lineage, normal, random_tree

CAPACITY, SIZE = Capacity(3, 140, 256, 1000), 21


@pytest.fixture(scope="module")
def run(isa):
    operators = [Plant(shift=1), Grow(shift=1), Choose(), RecordAccepted(), FollowAccepted()]
    operators += [KeepRootFeatures(SIZE), LoadFeatures(SIZE), StoreFeatures(SIZE)]
    return Library(isa, {operator.name: operator for operator in operators}, CAPACITY)


def begin(texts, budget=63):
    """Sequences about to decode, in slots other than their entries."""
    s = Loop(CAPACITY)
    s.sequences, s.batch_slot[:] = len(texts), (2, 0, 1)
    s.batch_chain[:] = s.batch_outputs[:] = s.batch_samples[:] = 1
    s.batch_budget[:], s.batch_draft_start[:] = budget, -1
    for entry, text in enumerate(texts):
        s.tokens[s.batch_slot[entry], : len(text)], s.batch_start[entry] = text, len(text) - 1
    return s


def hint(s, entry, parents):
    s.batch_hint_count[entry] = len(parents) - 1
    for node in range(1, len(parents)):
        s.batch_hints[entry, node - 1] = 500 + node, parents[node]


def draft(run, s, levels, odds, width=8):
    """Runs a drafter whose proposal of rank r is token 100 + r. Returns each node's chance by its path of tokens."""
    s.batch_draft_start[:], s.beam_width[0], s.proposals[0] = s.batch_start, width, len(odds(0))
    run("plant", s)
    chances = {}
    for level in range(levels):
        outputs = s.output_count[0]
        proposed = np.tile(np.arange(100, 100 + MAX_CHILDREN, dtype=np.int32), (outputs, 1))
        probabilities = np.zeros(proposed.shape, np.float32)
        for output in range(outputs):
            entry = s.output_entry[output]
            key = (entry, *path_of(s, entry, s.row_node[s.output_row[output]]))
            probabilities[output, : s.proposals[0]] = row = odds(level)
            chances |= {(*key, 100 + rank): chances.get(key, 1) * p for rank, p in enumerate(row)}
        run("grow", s, outputs=outputs, level=level, proposed=proposed, probabilities=probabilities)
    return chances


def path_of(s, entry, node):
    return [s.nodes[entry, n, Node.TOKEN] for n in lineage(s.nodes[entry, :, Node.PARENT], node)]


def choose(run, s):
    """Checks the rows against `lay_out`, and returns the chosen nodes as (entry, *tokens)."""
    run("choose", s)
    entries, chosen = [], []
    for entry in range(s.sequences):
        root, size = s.root_row[entry], s.tree_size[entry]
        parents = [-1, *(s.row_parent[root + 1 : root + size] - root)]
        entries.append((s.batch_slot[entry], s.batch_start[entry], s.batch_chain[entry], parents))
        chosen += [(entry, *(s.row_token[root + n] for n in lineage(parents, node))) for node in range(1, size)]
    expected = Loop(CAPACITY)
    assert s.row_count[0] == lay_out(expected, entries)
    for place, wanted in zip(s.row_place[: s.row_count[0]], expected.row_place, strict=False):
        used = Place.PATH + wanted[Place.POSITION] + 1 - wanted[Place.SHARED]
        assert np.array_equal(place[:used], wanted[:used])
    assert np.array_equal(s.tile_start[: s.tile_count[0] + 1], expected.tile_start[: expected.tile_count[0] + 1])
    return chosen


def test_prompts_and_hints_are_laid_out(run, rng):
    s, parents = begin([range(70), range(10, 15), range(20, 29)]), random_tree(rng, 40)
    s.batch_start[:], s.batch_chain[:], s.batch_outputs[:], s.batch_budget[1] = (0, 2, 8), (70, 3, 1), (2, 0, 1), 0
    hint(s, 2, parents)
    run("plant", s)
    assert s.row_count[0] == 0
    assert choose(run, s) == [(2, *(500 + n for n in lineage(parents, node))) for node in range(1, 40)]
    assert s.row_token[:74].tolist() == [*range(70), 12, 13, 14, 28]
    assert s.output_row[: s.output_count[0]].tolist() == [68, 69, *range(73, 113)]
    assert s.output_entry[:42].tolist() == [0, 0] + [2] * 40
    assert s.root_output[[0, 2]].tolist() == [1, 2]


@pytest.mark.parametrize(("budget", "room", "depth"), [(63, 99, MAX_DEPTH), (5, 99, 5), (63, 4, 3), (63, 1, 0)])
@pytest.mark.parametrize("source", ["hints", "lookup", "drafter"])
def test_depth_is_limited(run, source, budget, room, depth):
    s = begin([[1, 2, 3] * 10], budget)
    s.length_limit[2], s.use_lookup[0] = 30 + room, source == "lookup"
    hint(s, 0, range(-1, 30) if source == "hints" else [-1])
    draft(run, s, 20 if source == "drafter" else 0, lambda _: [0.9])
    assert [len(path) - 1 for path in choose(run, s)] == list(range(1, depth + 1))


def continuation(history, drafted):
    text, best = history + drafted, (0, 0)
    for end in range(1, len(history)):
        best = max([best, *((n, end) for n in range(1, min(end, 16) + 1) if history[end - n : end] == text[-n:])])
    return history[best[1]] if best[0] else None


def test_lookup_continues_the_longest_then_latest_match(run, rng):
    texts = [rng.integers(alphabet, size=size).tolist() for alphabet in (2, 4, 40) for size in (1, 2, 5, 30, 200)]
    for text in [*texts, [*range(20), 7, *range(2, 20), 8, *range(20)]]:
        s, drafted = begin([text], 8), []
        s.use_lookup[0] = 1
        while len(drafted) < 8 and (token := continuation(text, drafted)) is not None:
            drafted.append(token)
        run("plant", s)
        assert choose(run, s) == [(0, *drafted[: n + 1]) for n in range(len(drafted))]


def test_lookup_and_the_drafter_share_a_node(run):
    s = begin([[5, 101, 5], [5, 9, 5]])
    s.use_lookup[0] = 1
    draft(run, s, 1, lambda _: [0.5, 0.25])
    found = [s.nodes[entry, 1 : s.node_count[entry]][:, [Node.TOKEN, Node.SOURCES]].tolist() for entry in (0, 1)]
    assert found == [[[100, 1], [101, 3]], [[100, 1], [101, 1], [9, 2]]]
    assert s.node_score[0, 2] > 0.25 > s.node_score[1, 2]


@pytest.mark.parametrize(("price", "floor"), [(0, 0), (0, 0.1), (0.05, 0), (2, 0)])
def test_choose_takes_the_likeliest_nodes_that_pay(run, rng, price, floor):
    s, budgets = begin([range(9), range(64), range(3)]), (7, 200, 20)
    s.batch_budget[:], s.node_floor[0], s.row_price[:] = budgets, floor, np.arange(CAPACITY.rows + 1) * price
    chances = draft(run, s, 4, lambda _: rng.dirichlet(np.ones(5))[:4])
    expected = []
    for entry, budget in enumerate(budgets):
        paying = [path for path, chance in chances.items() if path[0] == entry and chance > max(price, floor)]
        expected += sorted(paying, key=chances.get, reverse=True)[: min(budget, PAGE - 1)]
    assert choose(run, s) == expected


def test_choose_fills_rows_that_cost_nothing_more(run):
    s = begin([range(9)])
    s.row_price[:] = (np.arange(CAPACITY.rows + 1) + 3) // 4 * 0.5
    draft(run, s, 1, lambda _: [0.3, 0.2, 0.19, 0.18, 0.17, 0.16, 0.15, 0.14, 0.13])
    assert len(choose(run, s)) == 7


def test_nodes_and_rows_stop_at_their_capacity(run):
    s = begin([range(9)] * 3, budget=MAX_NODES)
    draft(run, s, 5, lambda _: [0.06] * MAX_CHILDREN, width=64)
    assert s.node_count.tolist() == [MAX_NODES] * 3
    assert len(choose(run, s)) == CAPACITY.rows - 3


@pytest.mark.parametrize(("budget", "expanded"), [(2, 0), (3, 1), (5, 4)])
def test_nodes_whose_children_could_not_be_chosen_are_not_expanded(run, budget, expanded):
    s = begin([range(9)], budget)
    draft(run, s, 1, lambda _: [0.5, 0.32, 0.2, 0.15])
    assert s.output_count[0] == expanded


def test_a_drafter_that_misses_loses_trust_in_every_bucket(run):
    s = begin([range(9)])
    for _ in range(5):
        draft(run, s, 1, lambda _: [0.6])
        choose(run, s)
        s.accepted_count[0], s.accepted_rows[0, 0], s.accepted_tokens[0, 0] = 1, 0, 7
        run("record_accepted", s)
    draft(run, s, 1, lambda _: [0.2])
    assert s.node_score[0, 1] < 0.02


def test_a_fixed_tree_ignores_scores_and_the_beam(run):
    s = begin([[1, 2, 1]])
    s.use_lookup[0], s.choice_count[2], s.choices[2, 1:6] = 1, 6, [(0, 0), (0, 2), (1, 1), (2, 0), (4, 2)]
    draft(run, s, 4, lambda _: [0.9, 1e-3, 1e-6], width=1)
    assert sorted(choose(run, s)) == [(0, 100), (0, 100, 101), (0, 102), (0, 102, 100), (0, 102, 100, 102)]


def test_the_drafter_runs_on_the_best_of_each_level(run):
    s = begin([range(9)])
    s.beam_floor[0] = 0.1
    draft(run, s, 0, lambda _: [0.5])
    assert (s.row_count[0], s.row_token[0], s.row_place[0, :4].tolist()) == (1, 8, [2, 7, 7, 8])
    draft(run, s, 2, lambda level: [[0.3, 0.5, 0.15], [0.1, 0.6, 0.1]][level], width=2)
    assert [path_of(s, 0, node) for node in s.row_node[: s.row_count[0]]] == [[101, 101], [100, 101]]
    assert s.row_place[:2, :6].tolist() == [[2, 9, 10, 8, 8, 10], [2, 9, 11, 8, 9, 11]]
    assert_close([s.beam_mass[0], s.draft_gain[0]], [0.48, 0.64])
    draft(run, s, 1, lambda _: [0.5, 0.05])
    assert s.row_count[0] == 1


def test_calibration_learns_the_true_rate(run):
    s = begin([range(9)])
    for step in range(200):
        draft(run, s, 1, lambda _: [0.9, 0.3])
        choose(run, s)
        s.accepted_count[0], s.accepted_tokens[0, 0] = 1, [100, 101, 101, 7][step % 4]
        run("record_accepted", s)
    assert_close(s.node_score[0, 1:3], [0.25, 0.5], 0.04)


def test_commit_records_the_path_and_pairs_rows_with_their_next_token(run):
    s = begin([range(9), range(20, 25)])
    s.batch_start[1], s.batch_chain[1] = 1, 3  # part of a prompt
    hint(s, 0, [-1, 0, 0, 1, 2])
    run("plant", s)
    choose(run, s)
    s.accepted_count[0], s.accepted_rows[0, :3], s.accepted_tokens[0, :3] = 3, (0, 2, 4), (502, 504, 77)
    expected = s.tokens.copy()
    expected[2, 9:12] = 502, 504, 77
    run("record_accepted", s)
    assert np.array_equal(s.tokens, expected)
    assert s.calibration.sum(0).tolist() == [2, 3]  # node 3's outcome stays unknown
    run("follow_accepted", s, rows=8)
    assert s.row_place[:8, Place.CELL].tolist() == [8, -1, 9, -1, 10, 1, 2, 3]
    assert s.row_token[[0, 2, 4, 5, 6, 7]].tolist() == [502, 504, 77, 22, 23, 24]


def test_each_row_loads_the_state_that_its_parent_stored(run, rng):
    s = begin([range(9), range(5), range(7)])
    s.features, x = np.zeros((3, 1 + PAGE, SIZE), np.float32), normal(rng, 8, SIZE)
    s.accepted_count[:], s.accepted_rows[:, :2] = (2, 0, 1), [(0, 3), (4, 5), (6, 7)]
    run("keep_root_features", s, x=x)
    left = {(0,): x[3], (1,): np.zeros(SIZE), (2,): x[6]}  # by the path of the node that will load it
    for levels in range(4):
        draft(run, s, levels, lambda _: [0.3, 0.5, 0.1], width=3)
        rows = s.row_count[0]
        paths = [(e, *path_of(s, e, n)) for e, n in zip(s.output_entry[:rows], s.row_node[:rows], strict=True)]
        assert np.array_equal(run("load_features", s, rows=rows), [left[path] for path in paths])
        x = normal(rng, rows, SIZE)
        run("store_features", s, rows=rows, x=x)
        left |= {(*path, token): state for path, state in zip(paths, x, strict=True) for token in (100, 101, 102)}
