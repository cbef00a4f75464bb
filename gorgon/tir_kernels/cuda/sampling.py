"""From one row of logits to one token, by a block. The rules and the noise are those of the CPU's sampler."""

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.scalars import exp
from gorgon.tir_kernels.cuda.scores import Scores
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, cast, equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST, log
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.portable.sampling import FAR, Noise, Penalties, finite

_WHOLE = 2.0**30  # all the probability, as an integer weight
_NOISE_RANGE = 26.0  # no token from further below the best can win


def load_logits(k: GpuBuilder, s: State, logits: Array, scores: Scores) -> None:
    limit = k.let(s.token_limit[0])
    scores.rewrite(lambda token, logit: select(token < limit, finite(logit), LOWEST), logits)


class Sampler:
    """`counts` is work space, an integer for each token."""

    def __init__(self, k: GpuBuilder, s: State, slot: Expr, scores: Scores, counts: Array) -> None:
        self._k, self._s, self._slot, self._scores, self._counts = k, s, slot, scores, counts
        self._floor = k.register(-FAR, "float32")

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr:
        k, s, slot, scores = self._k, self._s, self._slot, self._scores
        load_logits(k, s, logits, scores)
        self._adjust(row, output)
        best, peak = scores.best()
        token, temperature = k.register(best), k.let(s.temperature[slot])
        with k.when(temperature > 0.0):
            self._filter(peak, temperature)
            noise = Noise(k, s.seed.view(slot), k.let(s.row_place[row, Place.POSITION] + 1))
            contending = k.let(tirx.max(self._floor.value, -_NOISE_RANGE))

            def noisy(token: Expr, score: Expr) -> Expr:
                merit = k.register(LOWEST, "float32")
                with k.when(score >= contending):
                    merit.value = score + noise.at(token)
                return merit.value

            scores.rescan(noisy)
            token.value = scores.best()[0]
        return token.value

    def typical_floor(self) -> Expr:
        """As on the CPU. It leaves the kept tokens' log-weights in the scores, and LOWEST for the rest."""
        k, scores, floor = self._k, self._scores, self._floor.value
        scores.rewrite(lambda _, score: select(score >= floor, score, LOWEST))
        total = scores.sum(lambda score: exp(k, tirx.max(score, -FAR)))
        mean = scores.sum(lambda score: exp(k, tirx.max(score, -FAR)) * tirx.max(score, -FAR)) / total
        return k.let(log(k, tirx.min(total * 0.09, exp(k, mean) * 0.3)))

    def _adjust(self, row: Expr, output: Expr) -> None:
        """Masks, biases and penalties."""
        k, s, slot, memory = self._k, self._s, self._slot, self._scores.memory
        penalties = [k.let(each[slot]) for each in (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)]
        penalised = k.let(tirx.Not(tirx.all(*map(equal, penalties, (1.0, 0.0, 0.0)))))
        with k.when(s.masked[slot] > 0):
            words = s.token_mask.view(output)

            def allowed(token: Expr) -> Expr:
                return (words[tirx.min(token >> 5, words.shape[0] - 1)] >> (token & 31)) & 1

            self._scores.rewrite(lambda token, score: select(allowed(token) > 0, score, LOWEST))
        with k.when(tirx.any(penalised, s.bias_count[slot] > 0)):
            k.barrier()
            with k.thread_loop(s.bias_count[slot]) as index:
                token = k.let(s.bias_ids[slot, index])
                with k.when(token < s.token_limit[0]), k.when(memory[token] > LOWEST):
                    memory[token] = memory[token] + s.bias_values[slot, index]
            with k.when(penalised):
                self._penalise(row, *penalties)
            k.barrier()
            self._scores.rescan()

    def _penalise(self, row: Expr, repetition: Expr, presence: Expr, frequency: Expr) -> None:
        k, counts, memory = self._k, self._counts, self._scores.memory

        def clear(token: Expr, generated: Expr) -> None:
            k.atomic("Exch", counts, token, 0)

        def count(token: Expr, generated: Expr) -> None:
            k.atomic("Add", counts, token, select(generated, 1, 0))

        def apply_once(token: Expr, generated: Expr) -> None:
            times = k.atomic("Exch", counts, token, -1)
            with k.when(times >= 0), k.when(memory[token] > LOWEST):
                score = select(memory[token] > 0.0, memory[token] / repetition, memory[token] * repetition)
                memory[token] = score - select(times > 0, cast(times, "float32") * frequency + presence, 0.0)

        for visit in (clear, count, apply_once):
            k.barrier()
            Penalties(k, self._slot).each_seen(row, visit)

    def _filter(self, peak: Expr, temperature: Expr) -> None:
        k, s, slot, scores, floor = self._k, self._s, self._slot, self._scores, self._floor
        cooling = k.let(1.0 / tirx.max(temperature, 1e-30))
        scores.rewrite(lambda _, score: select(score > LOWEST, tirx.max((score - peak) * cooling, -2 * FAR), LOWEST))
        with k.when(s.top_k[slot] > 0):
            # Leaving out the tokens that cannot be among the best spares most of the atomic additions.
            hopeless = select(s.top_k[slot] > k.thread_count, -FAR, tirx.max(scores.worst_of_best(), -FAR))
            floor.value = scores.threshold(lambda _: 1, k.let(s.top_k[slot]), k.let(hopeless))
        with k.when(s.top_p[slot] < 1.0):
            lowest = floor.value
            unit = k.let(_WHOLE / scores.sum(lambda score: select(score >= lowest, exp(k, tirx.max(score, -FAR)), 0.0)))
            wanted = k.let(tirx.max(cast(s.top_p[slot] * _WHOLE, "int32"), 1))
            weightless = k.let(tirx.max(lowest, log(k, 0.25 / unit)))
            floor.value = scores.threshold(lambda score: cast(exp(k, score) * unit + 0.5, "int32"), wanted, weightless)
        with k.when(s.min_p[slot] > 1e-30):
            floor.value = tirx.max(floor.value, log(k, s.min_p[slot]))
