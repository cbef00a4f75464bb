"""The reference of one draw: from a row of logits, through a slot's settings, to a token."""

import numpy as np

from gorgon.formats.state import IMAGE_ROW, Place
from gorgon.tir_kernels.ops.maths import softmax
from gorgon.tir_kernels.ops.step import Step

LARGEST_LOGIT = 1e30  # leaves room for biases and penalties


def finite_logits(step: Step, logits: np.ndarray) -> np.ndarray:
    """Clamps infinities and makes NaN the lowest logit. Ids that the tokenizer lacks become impossible."""
    scores = np.clip(np.nan_to_num(logits.astype(float), nan=-LARGEST_LOGIT), -LARGEST_LOGIT, LARGEST_LOGIT)
    scores[step.token_limit[0] :] = -np.inf
    return scores


def log_weights(step: Step, row: int, output: int, logits: np.ndarray) -> np.ndarray:
    """Returns the log-weight of each token that may follow a row, and minus infinity for the others.

    At temperature 0 these are the logits after biases, mask and penalties. Otherwise the best one is 0.
    """
    slot = step.row_place[row, Place.SLOT]
    scores = finite_logits(step, logits)
    if step.masked[slot]:
        allowed = np.unpackbits(step.token_mask[output].view(np.uint8), count=len(scores), bitorder="little")
        scores[allowed == 0] = -np.inf
    adjust(step, slot, _text_up_to(step, row), scores)
    if step.temperature[slot] == 0:
        return scores
    scores = (scores - scores.max()) / step.temperature[slot]
    return np.where(scores >= filter_floor(step, slot, scores), scores, -np.inf)


def draw(step: Step, row: int, scores: np.ndarray) -> int:
    """Returns the token that follows a row, given its log-weights."""
    slot = step.row_place[row, Place.SLOT]
    if step.temperature[slot] > 0:
        position = step.row_place[row, Place.POSITION] + 1
        scores = scores + gumbel_noise(step.seed[slot], position, np.arange(len(scores)))
    return int(np.argmax(scores))


def gumbel_noise(seed: np.ndarray, position: int, tokens: np.ndarray) -> np.ndarray:
    """Returns -log(-log(u)) for each token, where the uniform u is a hash. `seed` has the seed's low and high half."""
    low, high = np.split(_mix(seed.astype(np.uint32) + np.array([1, 2], np.uint32)), 2)
    inner_key = _mix(_mix(low ^ np.uint32(position)) + high)
    outer_key = _mix(inner_key + low)
    words = _mix(_mix(tokens.astype(np.uint32) ^ inner_key) + outer_key)
    uniform = 1 - ((words >> 1) + 0.5) / 2**31
    return -np.log(-np.log(uniform))


def _mix(words: np.ndarray) -> np.ndarray:
    """Applies MurmurHash3's 32-bit finaliser."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def _text_up_to(step: Step, row: int) -> list[int]:
    """Returns the slot's text, and then the draft tokens from the root down to the row."""
    if step.row_parent[row] >= 0:
        return [*_text_up_to(step, step.row_parent[row]), step.row_token[row]]
    place = step.row_place[row]
    return step.tokens[place[Place.SLOT], : place[Place.POSITION] + 1].tolist()


def adjust(step: Step, slot: int, text: list[int], scores: np.ndarray) -> None:
    """Adds the biases, and then penalises: repetition in the whole text, and presence and frequency in the answer."""
    biases = step.bias_count[slot]
    scores[step.bias_ids[slot, :biases]] += step.bias_values[slot, :biases]
    seen = np.setdiff1d(text, IMAGE_ROW)
    repetition = float(step.repetition_penalty[slot])
    scores[seen] *= np.where(scores[seen] > 0, 1 / repetition, repetition)
    answer = np.array(text[step.prompt_length[slot] :], int)
    generated, times = np.unique(answer, return_counts=True)
    scores[generated] -= step.presence_penalty[slot] + step.frequency_penalty[slot] * times


def filter_floor(step: Step, slot: int, scores: np.ndarray) -> float:
    """Returns the least log-weight that top-k, top-p and min-p keep, in that order. Tokens that tie there all stay."""
    floor = -np.inf
    falling = np.sort(scores)[::-1]
    if 0 < step.top_k[slot] <= len(scores):
        floor = falling[step.top_k[slot] - 1]
    if step.top_p[slot] < 1:
        floor = falling[np.searchsorted(np.cumsum(softmax(falling[falling >= floor])), step.top_p[slot])]
    if step.min_p[slot] > 0:
        floor = max(floor, np.log(step.min_p[slot]))
    return floor
