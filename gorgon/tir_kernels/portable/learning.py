"""Teaches the learned drafter a step's logits, with a task for each output."""

import operator
from collections.abc import Callable

from tvm import tirx

from gorgon.formats.state import LEARNED_TABLES
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp
from gorgon.tir_kernels.dsl.vector import iota, splat, vectors
from gorgon.tir_kernels.ops import learned as spec
from gorgon.tir_kernels.ops.learned import COUNT, KEY, SUCCESSORS, WHOLE, LearnSuccessors, RankSuccessors
from gorgon.tir_kernels.portable import lookup
from gorgon.tir_kernels.portable.learned import Weighted, count_of, entry_of, key_of, place_of, successor_of
from gorgon.tir_kernels.portable.sampling import finite

_COLUMNS = 256  # in which the logits are laid out for ranking


def rank_successors(k: Builder, op: RankSuccessors) -> None:
    s = k.state
    logits = k.operand("logits")
    keys = k.operand("keys")
    ranked = k.operand("ranked")
    probabilities = k.operand("probabilities")
    written = k.operand("written")
    with k.each_row(k.scalar("outputs")) as output:
        entry = k.let(s.output_entry[output])
        row = k.let(s.output_row[output])
        with k.when(s.batch_samples[entry] > 0):
            tables = k.register(spec.RECYCLING_TABLES)
            with k.loop(s.accepted_count[entry]) as depth, k.when(equal(s.accepted_rows[entry, depth], row)):
                tables.value = LEARNED_TABLES
                written[output] = s.accepted_tokens[entry, depth]
            length = k.let(s.batch_start[entry] + s.batch_chain[entry])
            history = s.tokens.view(s.batch_slot[entry])
            suffix = lookup.suffix_of(k, history, length, s.nodes.view(entry), k.let(s.row_node[row]))
            with k.thread_loop(LEARNED_TABLES) as table:
                keys[output, table] = select(table < tables.value, key_of(k, suffix, table), 0)
            _rank(k, logits.view(output), ranked.view(output), probabilities.view(output))
        with k.otherwise(), k.thread_loop(LEARNED_TABLES) as table:
            keys[output, table] = 0


def _rank(k: Builder, logits: Array, ranked: Array, probabilities: Array) -> None:
    """One pass finds the best logit of each column. For each rank, only the winning column is then read again."""
    size = logits.extent()
    limit = k.let(tirx.min(k.state.token_limit[0], size))

    def scores_at(token: Index, lanes: int = 1) -> Expr:
        return select(iota(token, lanes) < limit, finite(k.let(logits.load(token, lanes))), LOWEST)

    peaks = k.scratch("float32", _COLUMNS)
    in_whole_lines = size - size % _COLUMNS
    for column, lanes in vectors(k, _COLUMNS):
        peak = k.register(splat(LOWEST, lanes))
        with k.loop(0, in_whole_lines, _COLUMNS) as line:
            peak.value = tirx.max(peak.value, scores_at(k.let(line + column), lanes))
        peaks[column] = peak.value
    with k.thread_loop(size % _COLUMNS) as column:
        peaks[column] = tirx.max(peaks[column], scores_at(k.let(in_whole_lines + column)))

    scores = k.scratch("float32", SUCCESSORS)
    with k.loop(SUCCESSORS) as rank:
        own_column = k.register(0)
        own_peak = k.register(LOWEST, "float32")
        with k.thread_loop(_COLUMNS) as column:
            own_column.value = select(peaks[column] > own_peak.value, column, own_column.value)
            own_peak.value = tirx.max(peaks[column], own_peak.value)
        best_column, best = k.all_argmax(own_column.value, own_peak.value)
        own_token = k.register(0)
        own_next = k.register(LOWEST, "float32")
        with k.thread_loop(ceil_div(size - best_column, _COLUMNS)) as line:
            token = k.let(line * _COLUMNS + best_column)
            score = k.let(scores_at(token))
            own_token.value = select(equal(score, best), token, own_token.value)
            own_next.value = tirx.max(own_next.value, select(score < best, score, LOWEST))
        ranked[rank] = k.all_reduce(own_token.value, tirx.max)
        peaks[best_column] = k.all_reduce(own_next.value, tirx.max)
        scores[rank] = best

    own_total = k.register(0.0, "float32")
    with k.thread_loop(SUCCESSORS) as rank:
        probabilities[rank] = exp(k, scores[rank] - scores[0])
        own_total.value = own_total.value + probabilities[rank]
    total = k.all_reduce(own_total.value, operator.add)
    with k.thread_loop(SUCCESSORS) as rank:
        probabilities[rank] = probabilities[rank] / total


def learn_successors(k: Builder, op: LearnSuccessors) -> None:
    keys = k.operand("keys")
    ranked = k.operand("ranked")
    probabilities = k.operand("probabilities")
    written = k.operand("written")

    def seen_by(table: Expr, output: Expr, rank: Expr) -> tuple[Expr, Expr]:
        recycles = table < spec.RECYCLING_TABLES
        share = cast(probabilities[output, rank] * float(WHOLE), "int32")
        token = select(recycles, ranked[output, rank], written[output])
        return k.let(token), select(recycles, share, select(rank > 0, 0, WHOLE))

    with k.each_row(k.scalar("outputs")) as output, k.loop(LEARNED_TABLES) as table:
        key = k.let(keys[output, table])
        with k.when(key > 0):
            own_rivals = k.register(0)
            with k.thread_loop(output) as earlier:
                other = k.let(keys[earlier, table])
                is_rival = tirx.all(other > 0, equal(place_of(k, other), place_of(k, key)))
                own_rivals.value = own_rivals.value + select(is_rival, 1, 0)
            with k.when(k.all_reduce(own_rivals.value, operator.add) < 1):
                _update(k, entry_of(k, table, key), key, lambda rank: seen_by(table, output, rank))


def _update(k: Builder, entry: Array, key: Expr, seen: Callable[[Expr], tuple[Expr, Expr]]) -> None:
    """`seen` gives the new token of each rank, and its share."""
    is_known = k.let(equal(entry[KEY], key))
    stored_count = k.let(count_of(entry))
    with k.when(tirx.Not(is_known), stored_count > 1):
        entry[COUNT] = stored_count - 1
    with k.otherwise():
        count = k.let(select(is_known, stored_count, 0))
        both = Weighted.scratch(k, 2 * SUCCESSORS)
        with k.thread_loop(SUCCESSORS) as rank:
            old_token, old_share = successor_of(k, entry, rank)
            both.tokens[rank] = old_token
            both.weights[rank] = old_share * count
            new_token, new_share = seen(rank)
            both.tokens[SUCCESSORS + rank] = new_token
            both.weights[SUCCESSORS + rank] = select(new_token < spec.TOKEN_BOUND, new_share, 0)
        best = Weighted.scratch(k, SUCCESSORS)
        both.merge(k, best)
        with k.thread_loop(SUCCESSORS) as rank:
            share = tirx.min(tirx.truncdiv(best.weights[rank], count + 1), WHOLE)
            entry[spec.FIRST_SUCCESSOR + rank] = best.tokens[rank] << spec.SHARE_BITS | share
        entry[KEY] = key
        entry[COUNT] = tirx.min(count + 1, spec.MOST_COUNT)
