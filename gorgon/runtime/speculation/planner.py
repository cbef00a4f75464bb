"""Decides how deep to draft and what a row may cost, to make the most tokens per second.

Time has a price in tokens: the rate that recent steps achieved. Work is done if the tokens that it is expected to add
exceed the price of its time.
"""

import numpy as np

from gorgon.runtime.speculation.costs import Costs

_SMOOTHING = 0.05
_DEEPER_LEVELS = 1.3  # a level is worth more than its own nodes, since it opens the next
_PROBE_SHARE = 0.02  # of the time, for a paused draft model's reading
_PAYBACK_STEPS = 32  # within which a draft model must earn back reading the text so far
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 64
_CHEAP_STEP, _WIDEST_SEARCH = 1.5, 32


class Planner:
    def __init__(self, costs: Costs, max_rows: int, depth: int) -> None:
        self._costs, self._rows = costs, np.arange(max_rows + 1)
        slope = (costs.steps[-1] - costs.steps[-2]) / (costs.rows[-1] - costs.rows[-2]) if costs.rows[1:] else 1.0
        self._reading = costs.level * slope  # what a draft model spends per token of text
        beyond = np.maximum(self._rows - costs.rows[-1], 0) * slope
        self._step_cost = np.interp(self._rows, costs.rows, costs.steps) + beyond
        # Where whole trees of rows cost little, as on a GPU, the drafter should search wider.
        cheap = [rows for rows, cost in zip(costs.rows, costs.steps, strict=True) if cost <= _CHEAP_STEP]
        self.cheap_rows = min(max(cheap, default=0), _WIDEST_SEARCH) if costs.rows[-1] > _WIDEST_SEARCH else 0
        self._row_cost = 0.0
        self._tokens = self._time = 1.0  # moving averages per step, for the current batch size
        self._sequences = 1
        self._yields = [0.5] * depth  # tokens that a level adds, per unit of score that it is given
        self._pause, self._paused = _FIRST_PAUSE, 0

    @property
    def _rate(self) -> float:
        return self._tokens / self._time

    def prices(self, sequences: int, base_rows: int, context: float) -> tuple[np.ndarray, float]:
        """The price of a step by its row count, and the score below which a node cannot pay for its row."""
        if sequences != self._sequences:
            per_sequence = self._tokens / self._sequences
            self._sequences, self._tokens = sequences, per_sequence * sequences
            self._time = float(self._step_cost[min(round(self._tokens), self._rows[-1])])
        self._row_cost = self._costs.attention * context
        prices = self._rate * (self._step_cost + self._row_cost * self._rows)
        extra = min(8, len(prices) - 1 - base_rows)
        return prices, max(float(prices[base_rows + extra] - prices[base_rows]) / max(extra, 1) * 0.8, 0.01)

    def worth_expanding(self, level: int, score: float, backlog: int = 0) -> bool:
        """Whether to run the drafter on nodes whose scores sum to `score`, after it has read `backlog` tokens."""
        reading = backlog * self._reading
        if score * self._yields[level] * _DEEPER_LEVELS > self._rate * (self._costs.level + reading / _PAYBACK_STEPS):
            self._pause = self._pause if level else _FIRST_PAUSE
            return True
        if level:
            self._yields[level] += _SMOOTHING / 4 * (self._yields[level - 1] - self._yields[level])
            return False
        # A drafter that does not pay is tried now and then, the more rarely the dearer it is.
        self._paused += 1
        if self._paused < max(self._pause * max(1.0, 20 * self._costs.level), reading / _PROBE_SHARE):
            return False
        self._paused, self._pause = 0, min(2 * self._pause, _LONGEST_PAUSE)
        return True

    def record_level(self, level: int, score: float, gain: float) -> None:
        # Quick to rise, so that one good probe brings a paused drafter back.
        found = gain / score
        weight = 0.25 if level == 0 and found > 4 * self._yields[0] else 3 * _SMOOTHING
        self._yields[level] += weight * (found - self._yields[level])

    def record_step(self, rows: int, levels: int, tokens: int) -> None:
        if tokens <= self._sequences < self._tokens / 2:
            # A run of lookup hits, during which the drafter added nothing, has ended.
            self._paused = max(self._paused, self._pause)
        time = self._step_cost[rows] + self._row_cost * rows + self._costs.level * levels
        self._tokens += _SMOOTHING * (tokens - self._tokens)
        self._time += _SMOOTHING * (float(time) - self._time)
