"""One run of `gorgon train-heads`, from options to a report."""

import hashlib
import logging
import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gorgon.checkpoints.drafters.origin import family_marks
from gorgon.errors import GorgonError
from gorgon.home import gorgon_home
from gorgon.support.files import one_line
from gorgon.support.full_disk import reporting_full_disk
from gorgon.training import stages
from gorgon.training.base import Base
from gorgon.training.batches import Batcher, group
from gorgon.training.corpus import MIN_HELD_OUT, Corpus, Example, draft_vocabulary, split
from gorgon.training.data import UserData, read_data
from gorgon.training.distill import Distiller
from gorgon.training.finish import finish
from gorgon.training.hardware import choose_hardware, open_teacher
from gorgon.training.heads import HEADS
from gorgon.training.measure import measure, speed_over_default
from gorgon.training.options import DEFAULT_KIND, MAX_DEPTH, SIZE_MULTIPLE, TrainingOptions
from gorgon.training.progress import TimedStage
from gorgon.training.report import Report
from gorgon.training.sibling import SELF, default_writer, open_writer, write_share
from gorgon.training.start import Start
from gorgon.training.teacher import EngineTeacher, Teacher
from gorgon.training.workspace import Workspace, open_workspace, unfinished_settings
from gorgon.training.writer import GREEDY_SHARE, TEMPERATURE, ExampleWriter, SelfWriter, UserWriter

_logger = logging.getLogger(__name__)

TRANSFER_SHARE = 0.4  # the most of the training time that goes into carrying a sibling's heads over
_TABLES_AND_YAML = (".csv", ".tsv", ".yaml", ".yml")


class TrainingRun:
    def __init__(self, options: TrainingOptions) -> None:
        self.options = options
        self.data: UserData | None = read_data(options.data) if options.data else None
        base = Base(options.model)
        hardware = choose_hardware(options)
        self.base = base
        self.hardware = hardware
        depth = options.depth or hardware.depth
        self.start = Start(options, base, depth) if options.init else None
        if self.start:
            self.kind = self.start.saved.kind
            self.shape = self.start.shape
            self.draft_vocab = len(self.start.saved.token_map)
        else:
            self.kind = options.kind or DEFAULT_KIND
            self.shape = base.shape(self.kind, depth, options.intermediate_size)
            most_drafted = self.shape.vocab_size // SIZE_MULTIPLE * SIZE_MULTIPLE
            self.draft_vocab = min(options.draft_vocab or hardware.draft_vocab, most_drafted)
        self.layers = base.tapped_layers(self.kind)
        self.context = min(options.context, base.longest_context or options.context)

        self.earlier = {} if options.restart else unfinished_settings(options.output)
        self.began_in_first_release = bool(self.earlier) and "--writer" not in self.earlier
        if self.earlier:  # A run keeps its writer, whatever the default has become.
            self.writer_name = options.writer or self.earlier.get("--writer") or SELF
        else:
            self.writer_name = options.writer or default_writer(base, hardware) or SELF
        self.sibling = None if self.writer_name == SELF else open_writer(self.writer_name, base)

    def settings(self) -> dict[str, Any]:
        """Returns what must stay the same when a run resumes. The time budget may change."""
        return {
            "model": self.base.fingerprint,
            "--init": self.start and self.start.saved.checkpoint.fingerprint(),
            "--kind": self.kind,
            "--writer": self.sibling and self.writer_name,
            "--data": self._data_digest(),
            "--corpus": str(self.options.corpus and self.options.corpus.resolve()),
            "--depth": self.shape.depth,
            "--intermediate-size": self.shape.intermediate_size,
            "--draft-vocab": self.draft_vocab,
            "--context": self.context,
        }

    def _data_digest(self) -> str:
        if self.began_in_first_release and self.data and self.options.data:
            # That release read these otherwise, so its digest cannot be checked.
            has_system = any(chat[0]["role"] == "system" for chat in self.data.chats)
            if has_system or self.options.data.suffix.lower() in _TABLES_AND_YAML:
                return str(self.earlier["--data"])
        return hashlib.sha256(repr(self.data).encode()).hexdigest()

    def write(self, teacher: Teacher, workspace: Workspace) -> tuple[list[Example], float]:
        """Runs the writing stage. Returns all examples, and the seconds that went into writing them."""
        options = self.options
        hardware = self.hardware
        author = self.sibling or self.base
        corpus = Corpus(options.corpus / author.fingerprint if options.corpus else workspace.folder / "corpus")
        share = write_share(author, self.base, hardware)
        minutes = options.minutes * share if options.write_minutes is None else options.write_minutes
        with ExitStack() as stack:
            context = self.context
            if self.sibling and minutes and not workspace.has("training"):
                _logger.info("%s writes the text; --writer %s leaves that to the model", author.name, SELF)
                context = min(context, author.longest_context or context)
                teacher = stack.enter_context(closing(open_teacher(author, hardware, self.writer_name, context)))
            writer: ExampleWriter
            if self.data:
                writer = UserWriter(teacher, self.base.tokenizer, context, self.data)
                corpus.add(writer.given, name=self._data_digest()[:32])
                if writer.skipped:
                    _logger.info(
                        "skipping %d prompts over %d tokens; --context raises the limit",
                        writer.skipped,
                        writer.prompt_tokens,
                    )
            else:
                writer = SelfWriter(teacher, self.base.tokenizer, context, hardware.long_share)
            # Runs that share a corpus must not write the same text, nor repeat what it holds.
            seed = f"{options.seed} {self.kind} {len(list(corpus.folder.glob('*.npz')))}"
            tally = stages.write(writer, corpus, workspace, 60 * minutes, hardware.round_prompts, seed)
        return [example for example in corpus.read() if len(example.tokens) <= self.context], tally.seconds

    def own_answers(self, teacher: Teacher, workspace: Workspace, held_out: list[Example]) -> list[Example]:
        """Returns held-out text that the model wrote itself, which is the text that heads will meet."""
        if not (self.sibling or (self.data and self.data.has_answers)):
            return held_out
        corpus = Corpus(workspace.folder / "held-out")
        if not corpus.read():
            _logger.info("the model answers the held-out prompts")
            writer = ExampleWriter(teacher, self.base.tokenizer, self.context)
            prompts = list(dict.fromkeys(tuple(example.prompt.tolist()) for example in held_out))
            chosen = [list(prompt) for prompt in prompts[: self.hardware.round_prompts[0]]]
            temperatures = [0.0 if i < GREEDY_SHARE * len(chosen) else TEMPERATURE for i in range(len(chosen))]
            corpus.add(writer.answer(chosen, temperatures, random.Random(self.options.seed)))
        return corpus.read()

    def batcher(self, teacher: Teacher, workspace: Workspace, layers: tuple[int, ...], depth: int) -> Batcher:
        hardware = self.hardware
        # transformers on a GPU scores text faster than a disk returns the result.
        folder = workspace.folder / "features" if isinstance(teacher, EngineTeacher) else None
        return Batcher(teacher, layers, depth, hardware.device, hardware.dtype, hardware.memory, folder)

    def starting_weights(
        self, batcher: Batcher, groups: list[list[Example]], workspace: Workspace, budget: float
    ) -> tuple[dict[str, torch.Tensor] | None, float]:
        """Returns the tensors that training starts from, if any, and the seconds that went into them."""
        start = self.start
        if not start:
            return None, 0.0
        if not start.donor:
            return start.saved.tensors(), 0.0
        if not (state := workspace.load("transfer")):
            with (
                closing(open_teacher(start.donor, self.hardware, start.saved.base_model, self.context)) as donor,
                TimedStage("carrying the heads over", TRANSFER_SHARE * budget, 0.0) as stage,
            ):
                tensors = start.carry_over(donor, batcher, random.Random(0).sample(groups, len(groups)), stage)
            state = {"tensors": tensors, "seconds": stage.spent}
            workspace.save("transfer", state)
        return state["tensors"], state["seconds"]

    def train(self, teacher: Teacher, workspace: Workspace) -> tuple[Distiller, dict[str, Any], list[Example]]:
        """Returns the trained heads, the figures of their training, and the held-out examples."""
        options = self.options
        hardware = self.hardware
        examples, spent = self.write(teacher, workspace)
        training, held_out = split(examples, 1 if self.began_in_first_release else MIN_HELD_OUT)
        batcher = self.batcher(teacher, workspace, self.layers, self.shape.depth)
        groups = group(training, hardware.batch_rows)
        tensors, seconds = self.starting_weights(batcher, groups, workspace, 60 * options.minutes - spent)
        spent += seconds

        if self.start:
            token_map = self.start.saved.token_map
        elif saved := workspace.load("training"):
            token_map = saved["token_map"]
        else:
            token_map = torch.from_numpy(draft_vocabulary(training, self.shape.vocab_size, self.draft_vocab))
        torch.manual_seed(options.seed)
        heads = HEADS[self.kind](self.shape).to(hardware.device)
        if not workspace.has("training"):
            heads.initialise(batcher(groups[0]))
            if tensors:
                heads.adopt(tensors)
        embedding, output = self.base.matrices(hardware.device, hardware.dtype)
        distiller = Distiller(heads, embedding, output, token_map.to(hardware.device), self.base.logit_scale)
        rate = hardware.fine_tuning_rate if self.start else hardware.learning_rate
        budget = 60 * options.minutes - spent
        tally = stages.train(distiller, batcher, groups, workspace, budget, rate, hardware.band_rows)
        record = {
            "device": hardware.name,
            "seconds": round(spent + tally.seconds),
            "steps": tally.steps,
            "examples": len(training),
            "prompt_tokens": sum(example.prompt_length for example in training),
            "answer_tokens": sum(len(example.answer) for example in training),
            "trained_tokens": tally.tokens,
        }
        if self.sibling:
            record["writer"] = self.sibling.name
        if self.start:
            record["started_from_heads_for"] = self.start.saved.base_model
        return distiller, record, self.own_answers(teacher, workspace, held_out)

    def finish(
        self, teacher: Teacher, workspace: Workspace, trained: Distiller, record: dict[str, Any], text: list[Example]
    ) -> Report:
        base = self.base
        writer = self.sibling.name if self.sibling else self.options.writer
        about = {
            "kind": self.kind,
            "base_model": base.name,
            "base_fingerprint": base.fingerprint,
            "tokenizer_fingerprint": base.checkpoint.tokenizer_fingerprint(),
            **family_marks(base.checkpoint),
            "command": replace(self.options, kind=self.kind, writer=writer).command(base.name),
            "training": record,
        }
        groups = group(text, self.hardware.batch_rows) if text else []
        open_batcher = partial(self.batcher, teacher, workspace, depth=MAX_DEPTH)
        timed = partial(self._speed_over_default, text)
        return finish(self.options, base, trained, about, groups, open_batcher, timed, workspace.folder / "heads")

    def _speed_over_default(self, text: list[Example], heads: Path) -> float | None:
        if not self.options.measure:
            return None
        try:
            return speed_over_default(self.options.model, heads, text, self.context, self.hardware.engine_device)
        except (GorgonError, ImportError) as error:
            _logger.info("the heads could not be timed: %s", one_line(error))
            return None


def train_heads(options: TrainingOptions) -> Report:
    run = TrainingRun(options)
    places = " or ".join(str(folder) for folder in (options.output, options.corpus, gorgon_home()) if folder)
    try:
        with (
            reporting_full_disk(places, "move it"),
            open_workspace(options.output, run.settings(), options.restart) as workspace,
            closing(open_teacher(run.base, run.hardware, options.model, run.context)) as teacher,
        ):
            distiller, record, held_out = run.train(teacher, workspace)
            report = run.finish(teacher, workspace, distiller, record, held_out)
            del distiller
    except torch.OutOfMemoryError as error:
        raise GorgonError("the GPU ran out of memory; run the command again with a lower --memory-gb") from error
    except OSError as error:
        where = error.filename or options.output
        reason = error.strerror or one_line(error)
        raise GorgonError(f"cannot use {where}: {reason}; check the path and its permissions") from error
    if options.measure:
        _logger.info("measuring the speed-up")
        run.hardware.release_memory()  # the engine needs the memory that training had
        try:
            report.speed = measure(
                options.model, report.folder, run.kind, held_out, run.context, run.hardware.engine_device
            )
        except (GorgonError, ImportError) as error:
            # The heads are sound and saved, and may be meant for another machine.
            _logger.info("the speed-up could not be measured: %s", one_line(error))
    return report
