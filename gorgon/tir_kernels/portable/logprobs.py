"""Says which tokens' log-probabilities are wanted, and where they go. Each back end computes them in its own way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gorgon.formats.state import Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr


class LogprobQuery(NamedTuple):
    output: Expr  # whose logits are read
    token: Expr
    alternatives: Expr  # the number of likeliest tokens to list
    logprob: Array  # its first element takes the token's
    top_tokens: Array
    top_logprobs: Array


@contextmanager
def each_accepted_token(k: Builder, entry: Expr) -> Iterator[LogprobQuery]:
    """Loops over an entry's new tokens, if its slot wants log-probabilities."""
    s = k.state
    wanted = k.let(s.logprob_count[s.batch_slot[entry]])
    with k.when(wanted > 0), k.loop(s.accepted_count[entry]) as depth:
        yield LogprobQuery(
            output=k.let(s.root_output[entry] + s.accepted_rows[entry, depth] - s.root_row[entry]),
            token=k.let(s.accepted_tokens[entry, depth]),
            alternatives=wanted - 1,
            logprob=s.accepted_logprobs.view(entry, depth, shape=(1,)),
            top_tokens=s.top_tokens.view(entry, depth),
            top_logprobs=s.top_logprobs.view(entry, depth),
        )


@contextmanager
def following_prompt_token(k: Builder, output: Expr) -> Iterator[LogprobQuery]:
    """Runs the body if a token of the prompt follows the output, and its slot wants log-probabilities."""
    s = k.state
    place = s.row_place.view(s.output_row[output])
    slot = k.let(place[Place.SLOT])
    following = k.let(place[Place.POSITION] + 1)
    wanted = k.let(s.logprob_count[slot])
    with k.when(wanted > 0, following < s.prompt_length[slot]):
        yield LogprobQuery(
            output=output,
            token=k.let(s.tokens[slot, following]),
            alternatives=wanted - 1,
            logprob=s.prompt_logprobs.view(output, shape=(1,)),
            top_tokens=s.prompt_top_tokens.view(output),
            top_logprobs=s.prompt_top_logprobs.view(output),
        )
