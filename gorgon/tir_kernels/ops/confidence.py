"""Puts all drafters' proposals on one scale: the chance of being accepted, learnt while running.

A proposal has a prior, from the drafter's probability and the length of the lookup match, and a bucket of like
proposals. Its chance is the prior times the bucket's ratio of hits to summed priors. Where the drafter alone proposes,
that ratio starts from the drafter's overall one, so that useless heads are found out within a few steps.
"""

from dataclasses import dataclass

import numpy as np

# These stand in place of a drafter's probability.
NOT_RUN = -2.0
NOT_PROPOSED = -1.0

# A bucket's digits, from the most significant: the probability's bin, the match length's bin, and three flags.
# The first two bins of probabilities are those of NOT_RUN and NOT_PROPOSED.
PROBABILITY_EDGES = (-1.5, -0.5, 0.03, 0.1, 0.25, 0.5, 0.8)
LENGTH_EDGES = (1, 2, 3, 4, 6, 10, 16)
_DIGITS = (len(PROBABILITY_EDGES) + 1, len(LENGTH_EDGES) + 1, 2, 2, 2)
OVERALL_BUCKET = 1  # no proposal falls in it, so it holds the drafter's overall record

EVEN_ODDS_LENGTH = 4.0  # of a match that is continued half of the time
OVERRULED_MATCH = 0.7  # discounts a continuation that the drafter ran on and did not propose
INERTIA = 3.0  # hits that a bucket's prior is worth
OVERALL_INERTIA = 0.25
MEMORY = 80.0  # hits plus priors beyond which old outcomes fade
FADE = 0.95
CEILING = 0.98  # keeps a child's score below its parent's


@dataclass(frozen=True)
class Proposal:
    """What is known of a token when it is proposed."""

    probability: float  # the drafter's, or NOT_RUN or NOT_PROPOSED
    match_length: int  # of the lookup match that ends in its parent
    continues_match: bool
    below_root: bool  # whether its parent is the root
    sampled: bool  # whether the sequence has a temperature

    @property
    def bucket(self) -> int:
        probability_bin = sum(self.probability >= edge for edge in PROBABILITY_EDGES)
        length_bin = sum(self.match_length >= edge for edge in LENGTH_EDGES)
        digits = (probability_bin, length_bin, self.continues_match, self.below_root, self.sampled)
        return int(np.ravel_multi_index(tuple(map(int, digits)), _DIGITS))

    @property
    def prior(self) -> float:
        """Its chance before anything is learnt. Lookup and the drafter count as independent evidence."""
        by_lookup = self.match_length / (self.match_length + EVEN_ODDS_LENGTH)
        if self.probability == NOT_RUN:
            return by_lookup
        if self.probability == NOT_PROPOSED:
            return OVERRULED_MATCH * by_lookup**2
        if self.continues_match:
            return 1 - (1 - self.probability) * (1 - by_lookup)
        return self.probability * (1 - by_lookup**2)

    def chance(self, calibration: np.ndarray) -> float:
        """Corrects the prior by how often its bucket has been right."""
        trust = 1.0
        if _by_drafter_alone(self.bucket):
            overall_hits, overall_priors = calibration[OVERALL_BUCKET] + OVERALL_INERTIA
            trust = min(overall_hits / overall_priors, 1.0)
        hits, priors = calibration[self.bucket]
        return min(self.prior * ((hits + trust * INERTIA) / (priors + INERTIA)), CEILING)


def learn(calibration: np.ndarray, bucket: int, prior: float, hit: bool) -> None:
    """Records one proposal's outcome."""
    buckets = [bucket, OVERALL_BUCKET] if _by_drafter_alone(bucket) else [bucket]
    for each in buckets:
        if calibration[each].sum() > MEMORY:
            calibration[each] *= FADE
        calibration[each] += (hit, prior)


def _by_drafter_alone(bucket: int) -> bool:
    probability_bin, _, continues_match, _, _ = np.unravel_index(bucket, _DIGITS)
    return bool(probability_bin >= 2 and not continues_match)
