"""From one row of logits to one token, without sorting the vocabulary.

A token is drawn by adding Gumbel noise and taking the largest. The noise depends only on (seed, position, token), so
a draw is the same in any batch or tree, and a drafter that adds the same noise often foresees it.
"""

from collections.abc import Callable

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, cast
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import (
    LANES,
    LOWEST,
    argmax,
    bits,
    equal,
    exp,
    fma,
    iota,
    like,
    log,
    padded,
    select,
    splat,
    sum_lanes,
    vectors,
)

_LARGEST_LOGIT = 1e30
FAR = 1e4  # no noise lifts a token from this far below the best


def _mix(k: Builder, word: Expr) -> Expr:
    """MurmurHash3's 32-bit finaliser."""
    word = k.let(word)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = k.let((word ^ (word >> like(shift, word))) * like(factor, word))
    return k.let(word ^ (word >> like(16, word)))


class Noise:
    def __init__(self, k: Builder, seed: Array, position: Expr) -> None:
        self._k = k
        low, high = (_mix(k, bits(seed[index], "uint32") + tirx.const(index + 1, "uint32")) for index in (0, 1))
        inner = _mix(k, _mix(k, low ^ bits(position, "uint32")) + high)
        self._keys = inner, _mix(k, inner + low)

    def at(self, tokens: Expr) -> Expr:
        k = self._k
        word = _mix(k, _mix(k, bits(tokens, "uint32") ^ self._keys[0]) + self._keys[1])
        # The largest noise comes from uniforms near 1, where float32 is coarse, so work from their distance to 1.
        gap = k.let((cast(bits(word >> like(1, word), "int32"), "float32") + 0.5) * (2.0**-31 * (1 - 2.0**-23)))
        exponential = select(gap < 2.0**-10, fma(gap * gap, 0.5, gap), log(k, 1.0 - gap) * -1.0)
        return log(k, exponential) * -1.0


def finite(logit: Expr) -> Expr:
    is_number = (bits(logit, "int32") & 0x7FFFFFFF) <= 0x7F800000
    bounded = tirx.min(tirx.max(logit, like(-_LARGEST_LOGIT, logit)), like(_LARGEST_LOGIT, logit))
    return select(is_number, bounded, -_LARGEST_LOGIT)


def load_logits(k: Builder, s: State, logits: Array, scores: Array) -> None:
    """Makes them finite, and LOWEST for the rows that have no token."""
    limit = k.let(s.token_limit[0])
    for start, lanes in vectors(k, logits.shape[0]):
        value = k.let(padded(k, logits.load(start, lanes), LOWEST))
        scores[start] = select(iota(start) < limit, finite(value), LOWEST)


def for_seen(k: Builder, s: State, slot: Expr, row: Expr, visit: Callable[[Expr, Expr], None]) -> None:
    """Each token of the text and of the row's ancestors, with whether it was generated."""
    with k.spread(s.row_place[row, Place.SHARED]) as position:
        visit(k.let(s.tokens[slot, position]), position >= s.prompt_length[slot])
    node = k.register(row)
    with k.when(k.member < 1), k.repeat_while(s.row_parent[node.live] >= 0):
        visit(k.let(s.row_token[node.value]), True)
        node.value = s.row_parent[node.value]


class Sampler:
    """Works in `scores` and `spare`, two arrays of the vocabulary's size rounded up to whole vectors."""

    def __init__(self, k: Builder, s: State, slot: Expr, scores: Array, spare: Array) -> None:
        self.k, self.s, self.slot, self.scores, self.spare = k, s, slot, scores, spare
        self.size = scores.shape[0]

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr:
        """Unless the temperature is 0, leaves the kept tokens' log-weights in `scores` and LOWEST for the rest."""
        k, s = self.k, self.s
        self._load(logits, output)
        self._penalise(row)
        best, peak = argmax(k, self.scores)
        token = k.register(best)
        with k.when(s.temperature[self.slot] > 0.0):
            self._filter(peak)
            noise = Noise(k, s.seed.window(self.slot), k.let(s.row_place[row, Place.POSITION] + 1))
            with k.loop(0, self.size, LANES) as start:
                self.spare[start] = self.scores.load(start, LANES) + noise.at(iota(start))
            token.value = argmax(k, self.spare)[0]
        return token.value

    def typical_floor(self) -> Expr:
        """The log-weight above which Medusa's rule takes a token: p > min(0.09, 0.3 exp(-entropy))."""
        k = self.k
        total = self._sum(lambda score, _: exp(k, score))
        mean = self._sum(lambda score, _: exp(k, score) * tirx.max(score, like(-FAR, score))) / total
        return k.let(log(k, tirx.min(total * 0.09, exp(k, mean) * 0.3)))

    def _load(self, logits: Array, output: Expr) -> None:
        k, s = self.k, self.s
        limit = k.let(s.token_limit[0])
        load_logits(k, s, logits, self.scores)
        with k.loop(s.bias_count[self.slot]) as index:
            token = k.let(s.bias_ids[self.slot, index])
            with k.when(token < limit):
                self.scores[token] = self.scores[token] + s.bias_values[self.slot, index]
        with k.when(s.masked[self.slot] > 0), k.loop(0, self.size, LANES) as start:
            allowed = (splat(s.token_mask[output, start >> 5], dtype="int32") >> iota(start & 31)) & 1
            self.scores[start] = select(allowed > 0, self.scores.load(start, LANES), LOWEST)

    def _penalise(self, row: Expr) -> None:
        k, s, counts = self.k, self.s, self.spare
        repetition, presence, frequency = (
            k.let(setting[self.slot]) for setting in (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
        )

        def clear(token: Expr, generated: Expr) -> None:
            counts[token] = 0.0

        def count(token: Expr, generated: Expr) -> None:
            counts[token] = counts[token] + select(generated, 1.0, 0.0)

        def apply_once(token: Expr, generated: Expr) -> None:
            times, score = k.let(counts[token]), k.let(self.scores[token])
            with k.when(times >= 0.0, score > LOWEST):
                score = select(score > 0.0, score / repetition, score * repetition)
                self.scores[token] = score - select(times > 0.0, fma(times, frequency, presence), 0.0)
                counts[token] = -1.0

        with k.when(tirx.Not(tirx.all(equal(repetition, 1.0), equal(presence, 0.0), equal(frequency, 0.0)))):
            for visit in (clear, count, apply_once):
                for_seen(k, s, self.slot, row, visit)

    def _filter(self, peak: Expr) -> None:
        """Temperature, top-k, top-p and min-p, in that order. Ties at a threshold stay."""
        k, s, slot = self.k, self.s, self.slot
        temperature = k.let(s.temperature[slot])
        with k.loop(0, self.size, LANES) as start:
            score = k.let(self.scores.load(start, LANES))
            self.scores[start] = select(score > LOWEST, tirx.max((score - peak) / temperature, splat(-2 * FAR)), LOWEST)
        floor = k.register(-FAR, "float32")
        with k.when(s.top_k[slot] > 0):
            floor.value = self._threshold(lambda _: splat(1.0), cast(s.top_k[slot], "float32"))
        with k.when(s.top_p[slot] < 1.0):
            lowest = floor.value
            with k.loop(0, self.size, LANES) as start:
                score = k.let(self.scores.load(start, LANES))
                self.spare[start] = select(score >= lowest, exp(k, score), 0.0)
            wanted = self._sum(lambda _, start: self.spare.load(start, LANES)) * s.top_p[slot]
            floor.value = tirx.max(lowest, self._threshold(lambda start: self.spare.load(start, LANES), wanted))
        with k.when(s.min_p[slot] > 1e-30):
            floor.value = tirx.max(floor.value, log(k, s.min_p[slot]))
        lowest = floor.value
        with k.loop(0, self.size, LANES) as start:
            score = k.let(self.scores.load(start, LANES))
            self.scores[start] = select(score >= lowest, score, LOWEST)

    def _threshold(self, weight: Callable[[Expr], Expr], wanted: Expr) -> Expr:
        """The highest floor that keeps `wanted` weight, by bisecting the bits of its distance below the best score."""
        k = self.k
        wanted = k.let(wanted)
        near, far = k.register(0), k.register(bits(tirx.const(FAR, "float32"), "int32"))
        with k.repeat_while(near.live < far.live):
            middle = k.let(near.value + ((far.value - near.value) >> 1))
            floor = k.let(bits(middle, "float32") * -1.0)
            with k.when(self._sum(lambda score, start: select(score >= floor, weight(start), 0.0)) >= wanted):
                far.value = middle
            with k.otherwise():
                near.value = middle + 1
        return bits(far.value, "float32") * -1.0

    def _sum(self, term: Callable[[Expr, Expr], Expr]) -> Expr:
        k = self.k
        total = k.register(splat(0.0))
        with k.loop(0, self.size, LANES) as start:
            total.value = total.value + term(k.let(self.scores.load(start, LANES)), start)
        return sum_lanes(k, total.value)
