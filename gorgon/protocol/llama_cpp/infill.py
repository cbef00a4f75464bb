"""The exchange behind /infill, which editors' plugins for llama-server call."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from gorgon.errors import PromptTooLong
from gorgon.protocol.exchange import EngineInterface, Exchange, Json
from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.fill_in import ContextFile, FillIn
from gorgon.protocol.openai.envelope import timings
from gorgon.protocol.openai.foreign_fields import IGNORED
from gorgon.protocol.openai.requests import Request
from gorgon.runtime.jobs import Job, Sink
from gorgon.runtime.results import Delta

_MAX_FILES = 1024
_MAX_RESPONSE_FIELDS = 64
_ANSWER_ROOM = 256  # tokens that other files must leave free, if the request sets no limit
_LINE_START = re.compile(r"\n([ \t]*)(?=\S)")


class _ExtraFile(Fields):
    filename: StrictStr = ""
    text: StrictStr


class _InfillRequest(Request):
    # Plugins always send `samplers`, whose order is fixed here. llama-server ignores `t_max_prompt_ms` too.
    ignored = IGNORED | {"samplers", "t_max_prompt_ms"}

    input_prefix: StrictStr
    input_suffix: StrictStr
    input_extra: list[_ExtraFile] = Field([], max_length=_MAX_FILES)
    prompt: StrictStr = ""
    n_indent: StrictInt = Field(0, ge=0)
    t_max_predict_ms: StrictFloat = 0
    return_tokens: StrictBool = False
    response_fields: list[StrictStr] = Field([], max_length=_MAX_RESPONSE_FIELDS)


class InfillExchange(Exchange):
    def __init__(self, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        request = _InfillRequest.parse(fields)
        for name, unused in (("n", 1), ("n_probs", 0), ("token_sources", False)):
            if getattr(request, name) != unused:
                raise InvalidField(name, f"{name} is not supported here; use /v1/completions with a suffix")
        super().__init__(engine, {**defaults, **request.options()}, 1, request.stream)
        self._request = request
        self._fill_in = FillIn(engine, "input_suffix")
        self._only_reads = self._options.get("max_tokens") == 0  # plugins fill the prefix cache that way
        if self._only_reads:
            self._options["max_tokens"] = 1
        prompt, self._truncated = self._fitted_prompt()
        limits = _LineLimits(request, self._new_sink())
        limits.job = engine.prepare(prompt, limits.take, self._fill_in.with_stops(self._options))
        self._jobs.append(limits.job)

    def response(self) -> Json:
        output = self.outputs[0]
        response = self._piece(output) | self._ending()
        if not self._request.return_tokens:
            response["tokens"] = []
        nested = response | {f"timings/{name}": value for name, value in response["timings"].items()}
        wanted = self._request.response_fields
        return {name: nested[name] for name in wanted if name in nested} if wanted else response

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        chunks = [self._piece(delta)] if delta.text else []
        return [*chunks, self._piece(Delta("", [])) | self._ending()] if delta.finish_reason else chunks

    def _piece(self, delta: Delta) -> Json:
        delta = Delta("", []) if self._only_reads else delta
        return {"index": 0, "content": delta.text, "tokens": delta.token_ids, "stop": False}

    def _ending(self) -> Json:
        output = self.outputs[0]
        word = output.stop_string if output.stop_string in self._options.get("stop", ()) else None
        return {
            "stop": True,
            "model": self.model,
            "stop_type": "limit" if output.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": self._truncated,
            "tokens_predicted": len(output.token_ids),
            "tokens_evaluated": output.prompt_tokens,
            "tokens_cached": output.cached_tokens,
            "timings": timings(output),
        }

    def _fitted_prompt(self) -> tuple[list[int], bool]:
        """Returns the prompt, and whether it lacks some of the other files. Those that come first are dropped first."""
        request = self._request
        files = [ContextFile(file.filename, file.text) for file in request.input_extra]
        room = self.engine.context_window_size - self._options.get("max_tokens", _ANSWER_ROOM)

        @cache
        def encoded(first: int) -> list[int]:
            return self._fill_in.prompt(request.input_prefix, request.input_suffix, request.prompt, files[first:])

        def fits(first: int) -> bool:
            try:
                return len(encoded(first)) <= room
            except PromptTooLong:
                return False

        first = 0 if not files or fits(0) else bisect_left(range(len(files)), True, key=fits)
        return encoded(first), first > 0


class _LineLimits:
    """Ends an answer at a line that is indented less than `n_indent`, or that starts after `t_max_predict_ms`."""

    job: Job | None = None

    def __init__(self, request: _InfillRequest, sink: Sink) -> None:
        self._indent = request.n_indent
        self._seconds = request.t_max_predict_ms / 1000
        self._sink = sink
        self._blank_line = ""  # the end of the text so far, if that is a line break and indentation

    def take(self, event: Delta | Exception) -> None:
        job = self.job
        if job is None:
            return
        if isinstance(event, Delta) and (end := self._end(event)) is not None:
            event = replace(event, text=event.text[:end], finish_reason="length")
            job.cancelled = True
        if isinstance(event, Exception) or event.finish_reason:
            self.job = None  # it refers to this object
        self._sink(event)

    def _end(self, delta: Delta) -> int | None:
        if 0 < self._seconds < delta.decode_seconds and "\n" in delta.text:
            return delta.text.index("\n") + 1
        text = self._blank_line + delta.text
        for line in _LINE_START.finditer(text):
            if len(line[1]) < self._indent:
                return line.end() - len(self._blank_line)
        _, line_break, last_line = text.rpartition("\n")
        self._blank_line = "" if last_line.strip() else line_break + last_line
        return None
