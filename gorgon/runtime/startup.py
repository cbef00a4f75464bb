"""Assembles what serves a loaded model: its loop, and any embedder."""

from functools import partial

from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.embedder import EmbedderSpec
from gorgon.formats.state import LEARNING
from gorgon.runtime.config import NO_DRAFT, EngineConfig
from gorgon.runtime.embedding.decoder_jobs import submit_to_decoder
from gorgon.runtime.embedding.embedder import Embedder
from gorgon.runtime.embedding.encoder_loop import EncoderLoop
from gorgon.runtime.images.encoder import RECENT_IMAGE_BYTES
from gorgon.runtime.loading import LoadedModel
from gorgon.runtime.loop import Loop
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.speculation.learning import Learning
from gorgon.runtime.speculation.policy import DraftPolicy
from gorgon.runtime.speculation.stepper import Stepper
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.trace import Trace
from gorgon.support.files import expand_home


def start_loop(config: EngineConfig, loaded: LoadedModel, token_limit: int) -> Loop:
    """The loop samples only ids below `token_limit`. From here on, it owns the library."""
    loaded.library.state.token_limit[0] = token_limit
    loaded.library.state.context_size[0] = loaded.memory.context
    stepper = _make_stepper(config, loaded)
    limits = loaded.files.manifest.limits
    allocator = loaded.memory.allocator(limits)
    scheduler = Scheduler(
        allocator, limits.sequences, limits.rows, config.prefill_mode, limits.outputs, limits.chunk_rows
    )
    return Loop(scheduler, stepper, config.max_queue, 0 if config.sharing == "none" else RECENT_IMAGE_BYTES)


def make_embedder(
    spec: EmbedderSpec, config: EngineConfig, loaded: LoadedModel, tokenizer: Tokenizer, loop: Loop | EncoderLoop
) -> Embedder:
    """Unless the user has chosen a context, its texts are no longer than those that the model was trained for."""
    context = loaded.memory.context
    if spec.max_length and not config.context_window_size:
        context = min(context, spec.max_length)
    submit = partial(submit_to_decoder, loop, config.sharing != "none") if isinstance(loop, Loop) else loop.submit
    return Embedder(spec, tokenizer, loaded.files.manifest.vocabulary, context, submit)


def _learning(config: EngineConfig, files: ModelFiles) -> Learning | None:
    kept = None if config.learned_file is None else expand_home(config.learned_file).resolve()
    if config.speculation == "auto" and LEARNING in files.manifest.capabilities:
        return Learning(config.sharing == "all", files.learned, kept)
    if kept and config.speculation != "auto":
        raise GorgonError(f"speculation={config.speculation!r} learns nothing; leave out learned_file, or choose auto")
    if kept:
        raise GorgonError(f"the bundle {files.library.parent} has no learned drafter; run `gorgon compile` again")
    return None


def _make_stepper(config: EngineConfig, loaded: LoadedModel) -> Stepper:
    library = loaded.library
    has_drafter = library.manifest.drafter is not None and config.draft != NO_DRAFT
    policy = DraftPolicy(
        lookup=config.speculation in ("auto", "lookup"),
        drafter=has_drafter and config.speculation not in ("off", "lookup"),
        forced=config.speculation not in ("auto", "off"),
        rows=config.draft_rows,
        learning=_learning(config, loaded.files),
    )
    trace = None if config.trace is None else Trace(config.trace)
    return Stepper(library, policy, trace)
