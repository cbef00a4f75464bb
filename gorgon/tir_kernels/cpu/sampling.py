"""From one row of logits to one token, by the Gumbel-max trick and without sorting the vocabulary."""

from collections.abc import Callable

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.scores import argmax, rewrite, sum_over
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, bits, cast, like, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, log
from gorgon.tir_kernels.dsl.vector import LANES, iota, padded, splat, vectors
from gorgon.tir_kernels.ops.sampling import TYPICAL_ALPHA, TYPICAL_THRESHOLD
from gorgon.tir_kernels.portable.sampling import FAR, SMALLEST_MIN_P, Noise, Penalties, finite

_PENALISED = -1.0  # in place of a token's count


def load_logits(k: CpuBuilder, logits: Array, scores: Array) -> None:
    """Copies logits as finite scores. Those of ids that the tokenizer lacks become LOWEST, as the padding does."""
    limit = k.let(k.state.token_limit[0])
    for start, lanes in vectors(k, logits.extent()):
        logit = k.let(padded(k, logits.load(start, lanes), LOWEST))
        scores[start] = select(iota(start) < limit, finite(logit), LOWEST)


class Sampler:
    """Samples with one slot's settings. `scores` and `spare` each have room for the vocabulary in whole vectors."""

    def __init__(self, k: CpuBuilder, slot: Expr, scores: Array, spare: Array) -> None:
        self._k = k
        self.slot = slot
        self.scores = scores
        self._spare = spare

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr:
        """Unless the temperature is 0, this leaves the kept tokens' log-weights in `scores` and LOWEST for the rest."""
        k = self._k
        s = k.state
        load_logits(k, logits, self.scores)
        self._add_biases()
        self._apply_mask(output)
        self._penalise(row)
        best, peak = argmax(k, self.scores)
        token = k.register(best)
        with k.when(s.temperature[self.slot] > 0.0):
            self._filter(peak)
            noise = Noise(k, s.seed.view(self.slot), k.let(s.row_place[row, Place.POSITION] + 1))
            rewrite(k, self.scores, lambda score, start: score + noise.at(iota(start)), self._spare)
            token.value = argmax(k, self._spare)[0]
        return token.value

    def typical_floor(self) -> Expr:
        k = self._k
        total = sum_over(k, self.scores, lambda score, _: exp(k, score))
        mean = sum_over(k, self.scores, lambda score, _: exp(k, score) * tirx.max(score, like(-FAR, score))) / total
        # exp(-entropy) is exp(mean) / total, and a probability is a weight over the total.
        return k.let(log(k, tirx.min(total * TYPICAL_THRESHOLD, exp(k, mean) * TYPICAL_ALPHA)))

    def _add_biases(self) -> None:
        k = self._k
        s = k.state
        with k.loop(s.bias_count[self.slot]) as index:
            token = k.let(s.bias_ids[self.slot, index])
            with k.when(token < s.token_limit[0]):
                self.scores[token] = self.scores[token] + s.bias_values[self.slot, index]

    def _apply_mask(self, output: Expr) -> None:
        s = self._k.state

        def masked(score: Expr, start: Expr) -> Expr:
            word = splat(s.token_mask[output, start >> 5], dtype="int32")
            allowed = (word >> iota(start & 31)) & 1
            return select(allowed > 0, score, LOWEST)

        with self._k.when(s.masked[self.slot] > 0):
            rewrite(self._k, self.scores, masked)

    def _penalise(self, row: Expr) -> None:
        """Makes three passes over the text, so that the cost does not depend on the size of the vocabulary."""
        k = self._k
        counts = self._spare
        penalties = Penalties(k, self.slot)

        def clear(token: Expr, generated: Condition) -> None:
            counts[token] = 0.0

        def count(token: Expr, generated: Condition) -> None:
            counts[token] = counts[token] + select(generated, 1.0, 0.0)

        def apply_once(token: Expr, generated: Condition) -> None:
            times = k.let(counts[token])
            score = k.let(self.scores[token])
            with k.when(times > _PENALISED, score > LOWEST):
                self.scores[token] = penalties.apply(score, times)
                counts[token] = _PENALISED

        with k.when(penalties.active):
            for visit in (clear, count, apply_once):
                penalties.each_seen(row, visit)

    def _filter(self, peak: Expr) -> None:
        """Applies the temperature, top-k, top-p and min-p, in that order. Ties at a threshold stay."""
        k = self._k
        s = k.state
        slot = self.slot
        temperature = k.let(s.temperature[slot])

        def tempered(score: Expr, start: Expr) -> Expr:
            return select(score > LOWEST, tirx.max((score - peak) / temperature, splat(-2 * FAR)), LOWEST)

        def weight(start: Expr) -> Expr:
            return self._spare.load(start, LANES)

        rewrite(k, self.scores, tempered)
        floor = k.register(-FAR, "float32")
        with k.when(s.top_k[slot] > 0):
            floor.value = self._threshold(lambda _: splat(1.0), cast(s.top_k[slot], "float32"))
        with k.when(s.top_p[slot] < 1.0):
            top_k_floor = floor.value
            rewrite(k, self.scores, lambda score, _: select(score >= top_k_floor, exp(k, score), 0.0), self._spare)
            wanted = sum_over(k, self._spare, lambda kept, _: kept) * s.top_p[slot]
            floor.value = tirx.max(top_k_floor, self._threshold(weight, wanted))
        with k.when(s.min_p[slot] > SMALLEST_MIN_P):
            floor.value = tirx.max(floor.value, log(k, s.min_p[slot]))
        lowest_kept = floor.value
        rewrite(k, self.scores, lambda score, _: select(score >= lowest_kept, score, LOWEST))

    def _threshold(self, weight: Callable[[Expr], Expr], wanted: Expr) -> Expr:
        """Returns the highest floor that keeps `wanted` weight, by bisecting the bits of its distance below zero."""
        k = self._k
        wanted = k.let(wanted)
        near = k.register(0)
        far = k.register(bits(tirx.const(FAR, "float32"), "int32"))
        with k.repeat_while(near.live < far.live):
            middle = k.let(near.value + ((far.value - near.value) >> 1))
            floor = k.let(bits(middle, "float32") * -1.0)
            kept = sum_over(k, self.scores, lambda score, start: select(score >= floor, weight(start), 0.0))
            with k.when(kept >= wanted):
                far.value = middle
            with k.otherwise():
                near.value = middle + 1
        return bits(far.value, "float32") * -1.0
