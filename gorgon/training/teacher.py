"""The base model as a teacher: it writes text and shows its hidden states."""

import queue
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Teacher(Protocol):
    def generate(
        self, prompts: Sequence[list[int]], temperatures: Sequence[float], max_tokens: int, seed: int
    ) -> list[list[int]]:
        """Returns one continuation per prompt, with the stop token that ended it."""

    def features(self, tokens: Tensor, lengths: Sequence[int], layers: Sequence[int]) -> Tensor:
        """Returns [B, T, 1 + len(layers), H] for right-padded `tokens`.

        The third axis holds the state after the final norm, then the residual stream entering each of `layers`. The
        padding's features are finite and otherwise arbitrary.
        """

    def close(self) -> None: ...


def open_engine(model: str, **options: Any) -> Any:
    # Imported here, so that training on a GPU machine needs no TVM.
    from gorgon.engine import Engine

    return Engine(model, **options)


class EngineTeacher:
    """A teacher that runs the model in Gorgon's own engine."""

    def __init__(self, model: str, context: int, device: str = "auto") -> None:
        self.engine = open_engine(model, speculation="off", device=device, context_window_size=context)

    def generate(
        self, prompts: Sequence[list[int]], temperatures: Sequence[float], max_tokens: int, seed: int
    ) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        # Not `generate_many`, which has one temperature: two batches of half the size would take longer.
        jobs = []
        for i, (prompt, temperature) in enumerate(zip(prompts, temperatures, strict=True)):
            options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": 1.0, "seed": seed + i}
            jobs.append(self.engine.prepare(prompt, lambda event, i=i: events.put((i, event)), options))
        self.engine.submit(*jobs)
        unfinished = len(jobs)
        while unfinished:
            i, event = events.get()
            if isinstance(event, Exception):
                raise event
            answers[i] += event.token_ids
            unfinished -= bool(event.finish_reason)
        return answers

    def features(self, tokens: Tensor, lengths: Sequence[int], layers: Sequence[int]) -> Tensor:
        rows = [self.engine.features(row[:n], layers) for row, n in zip(tokens.tolist(), lengths, strict=True)]
        features = torch.zeros(*tokens.shape, *rows[0].shape[1:])
        for padded, row in zip(features.numpy(), rows, strict=True):
            padded[: len(row)] = row
        return features

    def close(self) -> None:
        self.engine.__exit__(None, None, None)
