"""OpenAI's requests, with Gorgon's and llama.cpp's additions. The engine checks the ranges of sampling options."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    field_validator,
    model_validator,
)

from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.openai.foreign_fields import IGNORED, NEUTRAL
from gorgon.protocol.request import (
    MAX_TOP_LOGPROBS,
    Stops,
)

MAX_CHOICES = 64  # n, times the prompts of a completion

TopCount = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Fields):
    include_usage: StrictBool = False


class Sampling(Fields):
    """The fields that are request options of the engine, under the same names."""

    max_tokens: StrictInt | None = None
    temperature: StrictFloat | None = None
    top_k: StrictInt | None = None
    top_p: StrictFloat | None = None
    min_p: StrictFloat | None = None
    seed: StrictInt | None = None
    repetition_penalty: StrictFloat | None = None
    presence_penalty: StrictFloat | None = None
    frequency_penalty: StrictFloat | None = None
    logit_bias: dict[StrictInt | Annotated[StrictStr, Field(max_length=20)], StrictFloat] | None = None
    stop: Stops | None = None
    ignore_eos: StrictBool | None = None
    medusa_choices: list[list[StrictInt]] | None = None
    heads_top_k: list[StrictInt] | None = None
    acceptance: StrictStr | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _mapped(cls, biases: Any) -> Any:
        """Reads llama.cpp's spellings: a list of pairs, and false for a token that is banned."""
        if isinstance(biases, list):
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 and type(pair[0]) is int for pair in biases):
                raise ValueError("give pairs of a token id and a bias")
            biases = dict(biases)
        if not isinstance(biases, Mapping):
            return biases
        return {token: -math.inf if bias is False else bias for token, bias in biases.items()}


class Request(Sampling):
    model_config = ConfigDict(extra="forbid")
    ignored = IGNORED
    neutral = NEUTRAL

    model: StrictStr | None = None
    n: StrictInt = Field(1, ge=1, le=MAX_CHOICES)
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] | None = None
    grammar: StrictStr | None = None
    json_schema: dict[str, Any] | None = None
    token_sources: StrictBool = False
    # llama.cpp's names. Some clients send them beside the usual ones.
    n_predict: StrictInt | None = None
    repeat_penalty: StrictFloat | None = None
    n_probs: TopCount = 0

    @field_validator("max_tokens", "n_predict", "seed")
    @classmethod
    def _unset(cls, number: int) -> int | None:
        return None if number == -1 else number  # as llama.cpp has it

    @property
    def top_count(self) -> int | None:
        """How many alternatives to report with each token's log-probability, or None to report neither."""
        return self.n_probs or None

    def options(self) -> dict[str, Any]:
        """Returns the engine's request options, as far as they were given."""
        given = {name: getattr(self, name) for name in Sampling.model_fields} | {"response_format": self._format()}
        given["max_tokens"] = min(
            (most for most in (self.max_tokens, self.n_predict) if most is not None), default=None
        )
        if self.repetition_penalty is None:
            given["repetition_penalty"] = self.repeat_penalty
        given["logprobs"] = self.top_count
        return {name: value for name, value in given.items() if value is not None}

    def _format(self) -> dict[str, Any] | None:
        formats = []
        if self.response_format and self.response_format.get("type") != "text":
            formats.append(self.response_format)
        if self.grammar:
            formats.append({"type": "grammar", "grammar": self.grammar})
        if self.json_schema is not None:
            formats.append({"type": "json_schema", "schema": self.json_schema})
        if len(formats) > 1:
            raise InvalidField("response_format", "response_format, grammar and json_schema compete; give only one")
        return formats[0] if formats else self.response_format or None


class CompletionRequest(Request):
    prompt: Any
    echo: StrictBool = False
    logprobs: TopCount | None = None
    suffix: StrictStr = ""

    @model_validator(mode="after")
    def _with_n_probs(self) -> Self:
        self.logprobs = self.top_count
        return self

    @property
    def top_count(self) -> int | None:
        return super().top_count if self.logprobs is None else self.logprobs

    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: Any) -> bool:
            is_list = isinstance(prompt, list | tuple)
            return isinstance(prompt, str) or (is_list and all(type(token) is int for token in prompt))

        prompts = [self.prompt] if is_one(self.prompt) else self.prompt
        if not isinstance(prompts, list | tuple) or not all(map(is_one, prompts)):
            raise InvalidField("prompt", "prompt is malformed; give text, token ids, or a list of either")
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            raise InvalidField("prompt", f"the prompts times n make {choices} choices; ask for at most {MAX_CHOICES}")
        return list(prompts)
