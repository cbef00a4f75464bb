"""The public engine."""

import importlib.util
import math
import os
import queue
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles, no_compiler
from gorgon.formats.embedder import EmbedderSpec, Task, check_task, tasks_by_spec
from gorgon.formats.manifest import Manifest
from gorgon.protocol.fitting import plain_prompt
from gorgon.runtime.backends.base import Device, Library
from gorgon.runtime.backlog import Backlog
from gorgon.runtime.config import EngineConfig
from gorgon.runtime.embedding.embedder import Embedder
from gorgon.runtime.embedding.encoder_loop import EncoderLoop
from gorgon.runtime.embedding.inputs import Input
from gorgon.runtime.images.processors import load_processor
from gorgon.runtime.jobs import Generation, Job, Scoring, Sink
from gorgon.runtime.loading import LoadedModel, load_model
from gorgon.runtime.loop import Loop
from gorgon.runtime.options import Options
from gorgon.runtime.prompts import checked_prompt
from gorgon.runtime.results import Delta, Output, Statistics
from gorgon.runtime.scheduling.memory import MemoryPlan, plan_memory
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.speculation.stepper import Stepper
from gorgon.runtime.startup import make_embedder, start_loop
from gorgon.runtime.text.chat_prompt import ChatPrompt
from gorgon.runtime.text.grammar import Grammars
from gorgon.runtime.text.text_stream import TextStream
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.support.checks import check_number
from gorgon.support.host import available_cores

if TYPE_CHECKING:
    from gorgon.protocol.api import Chat, Completions

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Iterable[int] | Messages  # raw text, token ids or chat messages


@dataclass(frozen=True)
class Internals:
    """An engine's parts, for Gorgon's own tools and tests. They may change in any release.

    They belong to the loop's thread, so use them from a sink, or while the engine has no requests.
    """

    library: Library
    scheduler: Scheduler
    stepper: Stepper
    grammars: Grammars


class Engine:
    """One model, loaded and ready. It may be called from several threads, whose requests then run as one batch."""

    limits_formats = False  # a server sets it, so that compiling one client's format cannot hold up the others

    def __init__(
        self,
        model: str | os.PathLike[str],
        quantization: str = "auto",
        speculation: str = "auto",
        draft: str | os.PathLike[str] | None = None,
        draft_rows: int | None = None,
        prefill_mode: str = "hybrid",
        device: str = "auto",
        threads: int | None = None,
        context_window_size: int | None = None,
        max_memory: int | None = None,
        max_queue: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        sharing: str = "all",
        learned_file: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        kv_cache: str = "auto",
    ) -> None:
        config = EngineConfig.resolve(
            model=model,
            quantization=quantization,
            speculation=speculation,
            draft=draft,
            draft_rows=draft_rows,
            prefill_mode=prefill_mode,
            device=device,
            threads=threads,
            context_window_size=context_window_size,
            max_memory=max_memory,
            max_queue=max_queue,
            trace=trace,
            sharing=sharing,
            learned_file=learned_file,
            adapter=adapter,
            kv_cache=kv_cache,
        )
        loaded = load_model(config, _jit, self._plan_memory)
        self.name = loaded.files.name
        self.manifest = loaded.files.manifest
        self.device = loaded.device.backend
        self.device_note = loaded.note
        self.threads = loaded.library.threads or config.threads or available_cores()
        self.context_window_size = loaded.memory.context
        self._library = loaded.library
        self._shares_prefixes = config.sharing != "none"
        try:
            self.tokenizer = Tokenizer(loaded.files.text)
            self.tokenizer.image_processor = load_processor(loaded.files, self.tokenizer)
            spec = EmbedderSpec.read(loaded.files.text)
            self.tasks = tasks_by_spec(spec)
            self._loop = self._start_loop(config, loaded)
        except BaseException:
            self._library.close()
            raise
        self._finalizer = weakref.finalize(self, self._loop.close)
        self.drafter_note = self._loop.stepper.policy.describe(self.manifest) if isinstance(self._loop, Loop) else ""
        self._embedder = spec and make_embedder(spec, config, loaded, self.tokenizer, self._loop)
        if self._embedder and "generate" not in self.tasks:
            self.context_window_size = self._embedder.context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends running requests with an error, and frees the threads and the memory."""
        self._loop.close()  # not through the finalizer, which would let a second caller go on without waiting
        self._finalizer.detach()

    @property
    def closed(self) -> bool:
        return self._loop.closed

    @property
    def sees_images(self) -> bool:
        return not isinstance(self.tokenizer.image_processor, str)

    @property
    def chat(self) -> "Chat":
        """Offers `chat.completions.create`, as the OpenAI client has it."""
        from gorgon.protocol.api import Chat  # pydantic is slow to import

        return Chat(self)

    @property
    def completions(self) -> "Completions":
        """Offers `completions.create`, as the OpenAI client has it."""
        from gorgon.protocol.api import Completions

        return Completions(self)

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The time that decoding has spent so far in each stage of the loop."""
        return dict(self._loop.stepper.stage_seconds) if isinstance(self._loop, Loop) else {}

    @property
    def internals(self) -> Internals:
        loop = self._decoder_loop
        return Internals(self._library, loop.scheduler, loop.stepper, self._grammars)

    def statistics(self) -> Statistics:
        return self._loop.statistics()

    def generate(self, prompt: Prompt, **options: Any) -> Output:
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Output]:
        """Answers the prompts as one batch. With a `seed`, prompt i uses seed + i."""
        answers: list[list[Delta]] = []
        ended: queue.SimpleQueue[Delta | Exception] = queue.SimpleQueue()

        def new_sink() -> Sink:
            deltas: list[Delta] = []
            answers.append(deltas)

            def sink(event: Delta | Exception) -> None:
                if isinstance(event, Delta):
                    deltas.append(event)
                if not isinstance(event, Delta) or event.finish_reason:
                    ended.put(event)

            return sink

        jobs = [self.prepare(prompt, new_sink(), own) for prompt, own in each_request(prompts, options)]
        events = self._run(jobs, ended)
        try:
            for _ in jobs:
                next(events)
        finally:
            events.close()
        return [Output.join(deltas) for deltas in answers]

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Delta, None, None]:
        """Yields a delta per step. Closing or dropping the iterator cancels the request."""
        events: queue.SimpleQueue[Delta | Exception] = queue.SimpleQueue()
        backlog = Backlog()

        def sink(event: Delta | Exception) -> None:
            if isinstance(event, Delta):
                backlog.add(event)
            events.put(event)

        job = self.prepare(prompt, sink, options)  # here, so that a bad request fails at the call
        job.backlog = backlog

        def deltas() -> Generator[Delta, None, None]:
            running = self._run([job], events)
            try:
                for delta in running:
                    backlog.take(delta)
                    yield delta
                    if delta.finish_reason:
                        return
            finally:
                running.close()
                backlog.discard()

        return deltas()

    def logits(self, token_ids: Iterable[int] | Messages) -> np.ndarray:
        """Returns the logits after each token, as float32 [tokens, vocabulary]. A chat may hold images."""
        self.check_task("generate")
        return self._score(token_ids, ("logits",))

    def features(self, token_ids: Iterable[int] | Messages, layers: Sequence[int] = ()) -> np.ndarray:
        """Returns hidden states as float32 [tokens, 1 + len(layers), hidden].

        The first of each token's is the one after the final norm, and the others are those that enter the layers.
        """
        taps = self.manifest.tap_layers
        if not set(layers) <= set(taps):
            raise GorgonError(f"the library exposes only the layers {list(taps)}, not {list(layers)}; ask for those")
        rows = self._score(token_ids, ("hidden", "taps"))
        states = rows.reshape(len(rows), 1 + len(taps), -1)
        wanted = [0, *(1 + taps.index(layer) for layer in layers)]
        return states[:, wanted]

    def embed(self, texts: Iterable[Input], **options: Any) -> np.ndarray:
        """Returns float32 [len(texts), width], pooled and normalised as the checkpoint says.

        The options are `prompt_name` or `prompt`, `dimensions` and `truncate`.
        """
        embedder = self.embedder("embed")
        return embedder.run(embedder.prepare_texts(texts, **options))

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> np.ndarray:
        """Returns the model's raw score of each document. The options are `prompt_name` or `prompt`, and `truncate`."""
        embedder = self.embedder("rerank")
        return embedder.run(embedder.prepare_pairs(query, documents, **options))

    def embedder(self, task: Task) -> Embedder:
        """Returns what prepares and submits the requests of `embed` or `rerank`, for a caller that must not wait."""
        if self._embedder and self._embedder.spec.refusal:
            raise GorgonError(self._embedder.spec.refusal)
        self.check_task(task)
        assert self._embedder
        return self._embedder

    def check_task(self, wanted: Task) -> None:
        """Refuses work that the model cannot do."""
        check_task(self.name, self.tasks, wanted)

    def prepare(self, prompt: Prompt | ChatPrompt, sink: Sink, options: Mapping[str, Any]) -> Generation:
        """Checks and tokenises a request, for `submit`. `sink` gets each delta, or an error, on the loop's thread."""
        self._loop.owner.check()
        self.check_task("generate")
        limits = self.manifest.limits
        defaults = self.tokenizer.generation_defaults
        resolved = Options.resolve(options, defaults, self._token_limit, limits, self._suppressed)
        if resolved.medusa_choices:
            self._check_fixed_tree(len(resolved.medusa_choices[-1]))
        constraint = self._grammars.compile(resolved.response_format)
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        elif _is_chat(prompt):
            prompt = plain_prompt(self.tokenizer, prompt, bound=constraint is not None)
        opens_turn = isinstance(prompt, ChatPrompt) and not prompt.continues
        tokens, images = checked_prompt(prompt, self.manifest.vocabulary, self.context_window_size, room=1)
        text = TextStream(self.tokenizer, tokens, resolved.stop, continues_prompt=not opens_turn)
        stop_ids = self.tokenizer.stop_ids
        job = Generation(tokens, sink, resolved, self.context_window_size, stop_ids, text, constraint, images)
        job.shares_prefix = self._shares_prefixes
        return job

    def submit(self, *requests: Job) -> None:
        """Queues prepared requests, all or none. Setting one's `cancelled` ends it."""
        self._decoder_loop.submit(*requests)

    def _start_loop(self, config: EngineConfig, loaded: LoadedModel) -> Loop | EncoderLoop:
        generates = "generate" in self.tasks
        if not self.manifest.generates:
            if generates:
                raise GorgonError(f"{self.name} is an encoder that does not say how to pool; add a modules.json")
            return EncoderLoop(self._library, config.max_queue)
        self._token_limit = min(self.tokenizer.size, self.manifest.vocabulary)
        self._grammars = Grammars(self.tokenizer, self._token_limit)
        biases = self.manifest.limits.biases
        generation = self.tokenizer.generation
        generation.note_unapplied(self.name, self._token_limit, biases, self.context_window_size)
        self._suppressed = generation.suppressed_ids(self._token_limit)[:biases]
        return start_loop(config if generates else replace(config, speculation="off"), loaded, self._token_limit)

    @property
    def _decoder_loop(self) -> Loop:
        if not isinstance(self._loop, Loop):
            raise GorgonError(f"{self.name} is an encoder, which has no decoding loop; call {self.tasks[0]} instead")
        return self._loop

    def _plan_memory(self, config: EngineConfig, device: Device, manifest: Manifest) -> MemoryPlan:
        """A server of several models overrides this, to fit them into one budget."""
        return plan_memory(manifest, config.context_window_size, device.memory_policy(config.max_memory))

    def _score(self, token_ids: Iterable[int] | Messages, tensors: tuple[str, ...]) -> np.ndarray:
        events: queue.SimpleQueue[np.ndarray | Exception | None] = queue.SimpleQueue()
        prompt = plain_prompt(self.tokenizer, token_ids, bound=False) if _is_chat(token_ids) else token_ids
        tokens, images = checked_prompt(prompt, self.manifest.vocabulary, self.context_window_size, room=0)
        running = self._run([Scoring(tokens, events.put, tensors, images)], events)
        try:
            chunks = []
            while (chunk := next(running)) is not None:
                chunks.append(chunk)
            return np.concatenate(chunks)
        finally:
            running.close()

    def _run(self, jobs: Sequence[Job], events: queue.SimpleQueue[Any]) -> Generator[Any, None, None]:
        """Submits the jobs and yields what their sinks queue. However it ends, the jobs are cancelled."""
        try:
            self.submit(*jobs)
            while not isinstance(event := events.get(), Exception):
                yield event
                self._loop.owner.check()
            raise event
        finally:
            for job in jobs:
                job.cancelled = True

    def _check_fixed_tree(self, depth: int) -> None:
        drafter = self.manifest.drafter if self._decoder_loop.stepper.policy.drafter else None
        heads = drafter.depth if drafter else 0
        if depth > heads:
            raise GorgonError(f"the fixed tree is {depth} deep, but the engine has {heads} draft heads; shorten it")


def each_request(prompts: Iterable[Prompt], options: Mapping[str, Any]) -> list[tuple[Prompt, dict[str, Any]]]:
    """Returns each prompt of a batch with its own options."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):  # a text would be answered letter by letter
        raise GorgonError(f"prompts is a {type(prompts).__name__}; give a list of prompts, or call generate")
    if options.get("seed") is None:
        return [(prompt, dict(options)) for prompt in prompts]
    seed = check_number("seed", options["seed"], int, -math.inf)
    return [(prompt, {**options, "seed": seed + index}) for index, prompt in enumerate(prompts)]


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def _jit(config: EngineConfig, device: Device) -> ModelFiles:
    """The runtime wheel comes without `gorgon.packaging`, and so runs only bundles."""
    if importlib.util.find_spec("gorgon.packaging") is None:
        raise no_compiler(config.model)
    from gorgon.packaging.jit.loading import model_files

    return model_files(config, device)
