"""Puts all drafters' proposals on one scale: the chance of being accepted, learnt while running.

A proposal has a prior, from the drafter's probability and the length of the lookup match, and a bucket of like
proposals. Its chance is the prior times the bucket's ratio of hits to summed priors. Where the drafter alone
proposes, that ratio starts from the drafter's overall one, so that useless heads are found out within a few steps.
"""

from tvm import tirx

from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, cast
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import equal, select

NOT_RUN, NOT_PROPOSED = -2.0, -1.0  # in place of a drafter's probability
_PROBABILITY_EDGES = (-1.5, -0.5, 0.03, 0.1, 0.25, 0.5, 0.8)
_LENGTH_EDGES = (1, 2, 3, 4, 6, 10, 16)
_INERTIA = 3.0  # hits that the prior is worth
_MEMORY = 80.0  # hits plus priors beyond which old outcomes fade
_CEILING = 0.98
_OVERALL = 1  # a bucket that no proposal falls in
_OVERALL_INERTIA = 0.25


def _bin(value: Expr, edges: tuple[float, ...]) -> Expr:
    return sum(select(value >= edge, 1, 0) for edge in edges)


def classify(k: Builder, probability: Expr, match: Expr, is_match: Expr, first: Expr, sampled: Expr) -> Expr:
    """The bucket of a proposal. `match` is the length of its parent's lookup match, which it may contradict."""
    bucket = _bin(probability, _PROBABILITY_EDGES) * 8 + _bin(match, _LENGTH_EDGES)
    for flag in (is_match, first, sampled):
        bucket = bucket * 2 + select(flag, 1, 0)
    return k.let(bucket)


def prior(k: Builder, probability: Expr, match: Expr, is_match: Expr) -> Expr:
    length = cast(match, "float32")
    copies = k.let(length / (length + 4.0))
    lookup_alone = select(probability < -1.5, copies, copies * copies * 0.7)
    agreed = select(probability < 0.0, lookup_alone, 1.0 - (1.0 - probability) * (1.0 - copies))
    return k.let(select(is_match, agreed, probability * (1.0 - copies * copies)))


def _by_drafter_alone(bucket: Expr) -> Expr:
    return tirx.all(bucket >= 2 * 64, equal(bucket & 4, 0))  # see the digits in `classify`


def chance(k: Builder, s: State, bucket: Expr, prior: Expr) -> Expr:
    hits, priors = (s.calibration[_OVERALL, field] + _OVERALL_INERTIA for field in (0, 1))
    trust = select(_by_drafter_alone(bucket), tirx.min(hits / priors, 1.0), 1.0)
    ratio = (s.calibration[bucket, 0] + trust * _INERTIA) / (s.calibration[bucket, 1] + _INERTIA)
    return k.let(tirx.min(prior * ratio, _CEILING))


def learn(k: Builder, s: State, bucket: Expr, prior: Expr, hit: Expr) -> None:
    def update(record: Array) -> None:
        fade = k.let(select(record[0] + record[1] > _MEMORY, 0.95, 1.0))
        record[0] = record[0] * fade + select(hit, 1.0, 0.0)
        record[1] = record[1] * fade + prior

    update(s.calibration.window(bucket))
    with k.when(_by_drafter_alone(bucket)):
        update(s.calibration.window(_OVERALL))
