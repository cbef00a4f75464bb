"""Puts all drafters' proposals on one scale: the chance of being accepted, learnt while running.

A proposal has a prior, from the drafter's probability and the length of the lookup match, and a bucket of like
proposals. Its chance is the prior times the bucket's ratio of hits to summed priors. Where the drafter alone proposes,
that ratio starts from the drafter's overall one, so that useless heads are found out within a few steps.
"""

import functools
import operator

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, cast, equal, select

# These stand in place of a drafter's probability.
NOT_RUN = -2.0
NOT_PROPOSED = -1.0
_BETWEEN_THOSE = -1.5

# A bucket's digits, from the most significant: the probability's bin, the match length's bin, and three flags.
_PROBABILITY_EDGES = (_BETWEEN_THOSE, -0.5, 0.03, 0.1, 0.25, 0.5, 0.8)
_LENGTH_EDGES = (1, 2, 3, 4, 6, 10, 16)
_LENGTH_BINS = len(_LENGTH_EDGES) + 1
_FLAGS = 3
_MATCH_FLAG = 4  # the first of the flags
_FIRST_PROPOSED_BUCKET = (2 * _LENGTH_BINS) << _FLAGS  # the two bins before it are NOT_RUN and NOT_PROPOSED
_OVERALL_BUCKET = 1  # no proposal falls in it, so it holds the drafter's overall record

# The fields of a bucket's record.
_HITS = 0
_PRIORS = 1

_EVEN_ODDS_LENGTH = 4.0  # of a match that is continued half of the time
_OVERRULED_MATCH = 0.7  # discounts a continuation that the drafter ran on and did not propose
_INERTIA = 3.0  # hits that a bucket's prior is worth
_OVERALL_INERTIA = 0.25
_MEMORY = 80.0  # hits plus priors beyond which old outcomes fade
_FADE = 0.95
_CEILING = 0.98  # keeps a child's score below its parent's


def classify(k: Builder, probability: Expr, match: Expr, is_match: Expr, below_root: Expr, sampled: Expr) -> Expr:
    """Returns a proposal's bucket. `match` is the length of its parent's lookup match, which it may contradict."""
    bucket = _bin(probability, _PROBABILITY_EDGES) * _LENGTH_BINS + _bin(match, _LENGTH_EDGES)
    for flag in (is_match, below_root, sampled):
        bucket = bucket * 2 + select(flag, 1, 0)
    return k.let(bucket)


def prior(k: Builder, probability: Expr, match: Expr, is_match: Expr) -> Expr:
    """Returns a proposal's chance before anything is learnt. Lookup and the drafter count as independent evidence."""
    length = cast(match, "float32")
    continues = k.let(length / (length + _EVEN_ODDS_LENGTH))
    lookup_alone = select(probability < _BETWEEN_THOSE, continues, continues * continues * _OVERRULED_MATCH)
    agreed = select(probability < 0.0, lookup_alone, 1.0 - (1.0 - probability) * (1.0 - continues))
    return k.let(select(is_match, agreed, probability * (1.0 - continues * continues)))


def chance(k: Builder, bucket: Expr, prior: Expr) -> Expr:
    """Corrects a prior by how often its bucket has been right."""
    records = k.state.calibration
    overall_hits = records[_OVERALL_BUCKET, _HITS] + _OVERALL_INERTIA
    overall_priors = records[_OVERALL_BUCKET, _PRIORS] + _OVERALL_INERTIA
    trust = select(_by_drafter_alone(bucket), tirx.min(overall_hits / overall_priors, 1.0), 1.0)
    ratio = (records[bucket, _HITS] + trust * _INERTIA) / (records[bucket, _PRIORS] + _INERTIA)
    return k.let(tirx.min(prior * ratio, _CEILING))


def learn(k: Builder, bucket: Expr, prior: Expr, hit: Expr) -> None:
    """Records one proposal's outcome."""

    def update(record: Array) -> None:
        fade = k.let(select(record[_HITS] + record[_PRIORS] > _MEMORY, _FADE, 1.0))
        record[_HITS] = record[_HITS] * fade + select(hit, 1.0, 0.0)
        record[_PRIORS] = record[_PRIORS] * fade + prior

    update(k.state.calibration.view(bucket))
    with k.when(_by_drafter_alone(bucket)):
        update(k.state.calibration.view(_OVERALL_BUCKET))


def _bin(value: Expr, edges: tuple[float, ...]) -> Expr:
    return functools.reduce(operator.add, (select(value >= edge, 1, 0) for edge in edges))


def _by_drafter_alone(bucket: Expr) -> Expr:
    return tirx.all(bucket >= _FIRST_PROPOSED_BUCKET, equal(bucket & _MATCH_FLAG, 0))
