"""A proposal's bucket, prior and chance, and the record of its outcome. `ops/confidence.py` defines them."""

import functools
import operator

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, cast, equal, select
from gorgon.tir_kernels.ops.confidence import (
    CEILING,
    EVEN_ODDS_LENGTH,
    FADE,
    INERTIA,
    LENGTH_EDGES,
    MEMORY,
    NOT_PROPOSED,
    NOT_RUN,
    OVERALL_BUCKET,
    OVERALL_INERTIA,
    OVERRULED_MATCH,
    PROBABILITY_EDGES,
)

_BETWEEN_THOSE = (NOT_RUN + NOT_PROPOSED) / 2

_LENGTH_BINS = len(LENGTH_EDGES) + 1
_FLAGS = 3
_MATCH_FLAG = 4  # the first of the flags
_FIRST_PROPOSED_BUCKET = (2 * _LENGTH_BINS) << _FLAGS  # the two bins before it are NOT_RUN and NOT_PROPOSED

# The fields of a bucket's record.
_HITS = 0
_PRIORS = 1


def classify(k: Builder, probability: Expr, match: Expr, is_match: Expr, below_root: Expr, sampled: Expr) -> Expr:
    """Returns a proposal's bucket. `match` is the length of its parent's lookup match, which it may contradict."""
    bucket = _bin(probability, PROBABILITY_EDGES) * _LENGTH_BINS + _bin(match, LENGTH_EDGES)
    for flag in (is_match, below_root, sampled):
        bucket = bucket * 2 + select(flag, 1, 0)
    return k.let(bucket)


def prior(k: Builder, probability: Expr, match: Expr, is_match: Expr) -> Expr:
    """Returns a proposal's chance before anything is learnt. Lookup and the drafter count as independent evidence."""
    length = cast(match, "float32")
    continues = k.let(length / (length + EVEN_ODDS_LENGTH))
    lookup_alone = select(probability < _BETWEEN_THOSE, continues, continues * continues * OVERRULED_MATCH)
    agreed = select(probability < 0.0, lookup_alone, 1.0 - (1.0 - probability) * (1.0 - continues))
    return k.let(select(is_match, agreed, probability * (1.0 - continues * continues)))


def chance(k: Builder, bucket: Expr, prior: Expr) -> Expr:
    """Corrects a prior by how often its bucket has been right."""
    records = k.state.calibration
    overall_hits = records[OVERALL_BUCKET, _HITS] + OVERALL_INERTIA
    overall_priors = records[OVERALL_BUCKET, _PRIORS] + OVERALL_INERTIA
    trust = select(_by_drafter_alone(bucket), tirx.min(overall_hits / overall_priors, 1.0), 1.0)
    ratio = (records[bucket, _HITS] + trust * INERTIA) / (records[bucket, _PRIORS] + INERTIA)
    return k.let(tirx.min(prior * ratio, CEILING))


def learn(k: Builder, bucket: Expr, prior: Expr, hit: Expr) -> None:
    """Records one proposal's outcome."""

    def update(record: Array) -> None:
        fade = k.let(select(record[_HITS] + record[_PRIORS] > MEMORY, FADE, 1.0))
        record[_HITS] = record[_HITS] * fade + select(hit, 1.0, 0.0)
        record[_PRIORS] = record[_PRIORS] * fade + prior

    update(k.state.calibration.view(bucket))
    with k.when(_by_drafter_alone(bucket)):
        update(k.state.calibration.view(OVERALL_BUCKET))


def _bin(value: Expr, edges: tuple[float, ...]) -> Expr:
    return functools.reduce(operator.add, (select(value >= edge, 1, 0) for edge in edges))


def _by_drafter_alone(bucket: Expr) -> Expr:
    return tirx.all(bucket >= _FIRST_PROPOSED_BUCKET, equal(bucket & _MATCH_FLAG, 0))
