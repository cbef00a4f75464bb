"""Describes a checkpoint's pooling, head and prompts as sentence-transformers would load them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.embedder_files import (
    MODEL_SETTINGS_FILE,
    MODULES_FILE,
    POOLING_KEY,
    RANK,
    TRANSFORMER_FILES,
    is_encoder,
)
from gorgon.checkpoints.embedders.heads import with_classifier, with_first_less_second
from gorgon.checkpoints.embedders.modules import read_modules, with_module
from gorgon.checkpoints.embedders.settings import Settings
from gorgon.checkpoints.embedders.tasks import has_modules, settings_folder, tasks_of
from gorgon.errors import GorgonError
from gorgon.formats.embedder import EmbedderSpec, Task

_CLASSIFICATION = "sequence-classification"
_TRANSFORMER_TASKS = ("feature-extraction", _CLASSIFICATION, "text-generation")
_TOKENIZER_SECTIONS = ("processor_kwargs", "tokenizer_args")
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "processing_kwargs"),
    *_TOKENIZER_SECTIONS,
    *("module_output_name", "unpad_inputs", "backend"),  # these change no result
)
_PAIR_ROLE = re.compile(r"""["']document["']""")


def describe(checkpoint: Checkpoint) -> EmbedderSpec:
    """Reads the head's weights too, so the checkpoint must have them. A language model outlives any fault here."""
    tasks = tasks_of(checkpoint)
    if "generate" not in tasks:
        return _describe(checkpoint, tasks[0])
    try:
        if lowers_case(checkpoint):  # the two tasks share one tokenizer
            raise Settings.optional(settings_folder(checkpoint), *TRANSFORMER_FILES).refusal("do_lower_case")
        return replace(_describe(checkpoint, tasks[0]), generates=True)
    except GorgonError as error:
        return EmbedderSpec(tasks[0], hidden=0, pooling=(), generates=True, refusal=str(error))


def lowers_case(checkpoint: Checkpoint) -> bool:
    folder = settings_folder(checkpoint)
    return has_modules(folder) and Settings.optional(folder, *TRANSFORMER_FILES).get("do_lower_case", bool, False)


def _describe(checkpoint: Checkpoint, task: Task) -> EmbedderSpec:
    config = checkpoint.config
    if isinstance(code := config.get("auto_map"), dict) and "AutoModel" in code:  # such code often drops the mask
        raise GorgonError(f"{checkpoint.name} names its own code in auto_map, which Gorgon never runs; choose another")
    folder = settings_folder(checkpoint)
    tokenizer = Settings.optional(folder, "tokenizer_config.json")
    length = tokenizer.fields.get("model_max_length")  # a huge float stands for no limit
    spec = EmbedderSpec(
        task=task,
        hidden=_hidden_size(checkpoint),
        pooling=(),
        max_length=length if type(length) is int and length > 0 else None,
        truncates_left=tokenizer.fields.get("truncation_side") == "left",
        token_types=is_encoder(config) and config.get("type_vocab_size") != 1,
    )
    if folder and has_modules(folder):
        return _with_prompts(_by_modules(spec, checkpoint, folder), Settings.optional(folder, MODEL_SETTINGS_FILE))
    if spec.task == "embed":
        # A GGUF has no word on normalising, and llama.cpp does it.
        return replace(spec, pooling=(config.get(POOLING_KEY, "mean"),), normalize=POOLING_KEY in config)
    if config.get(POOLING_KEY) == RANK and not is_encoder(config):
        return with_first_less_second(spec, checkpoint)
    template = checkpoint.text_files().get("chat_template.jinja", b"").decode()
    return with_classifier(replace(spec, template_variables={} if _PAIR_ROLE.search(template) else None), checkpoint)


def _hidden_size(checkpoint: Checkpoint) -> int:
    config = text_config(checkpoint.config)
    if size := config.get("hidden_size") or config.get("n_embd"):
        return size
    raise GorgonError(f"the config.json of {checkpoint.name} has no hidden_size; add it")


def _by_modules(spec: EmbedderSpec, checkpoint: Checkpoint, folder: Path) -> EmbedderSpec:
    modules = read_modules(folder)
    transformer = Settings.optional(folder, *TRANSFORMER_FILES)
    transformer.refuse_all_but(*_TRANSFORMER_KEYS)
    tokenizer = transformer.section(*_TOKENIZER_SECTIONS)
    tokenizer.refuse_all_but("model_max_length", "padding_side", "trust_remote_code")
    spec = replace(
        spec,
        max_length=tokenizer.count("model_max_length") or transformer.count("max_seq_length") or spec.max_length,
        template_variables=_template_variables(transformer),
    )
    purpose = transformer.get("transformer_task", str, _TRANSFORMER_TASKS[0])
    if purpose not in _TRANSFORMER_TASKS:
        raise transformer.refusal("transformer_task")
    if purpose == _CLASSIFICATION:
        spec = with_classifier(spec, checkpoint)
    for module in modules:
        spec = with_module(spec, module, checkpoint)
    if not spec.pooling or (spec.task == "rerank" and spec.width != 1):
        result = "one vector for a text" if spec.task == "embed" else "one score for a pair"
        raise GorgonError(f"the modules in {folder / MODULES_FILE} do not give {result}; choose another model")
    return spec


def _template_variables(transformer: Settings) -> dict[str, Any] | None:
    processing = transformer.section("processing_kwargs")
    processing.refuse_all_but("chat_template")
    takes_messages = "message" in transformer.get("modality_config", dict, {})
    return processing.get("chat_template", dict, {}) if takes_messages else None


def _with_prompts(spec: EmbedderSpec, settings: Settings) -> EmbedderSpec:
    section = settings.section("prompts")
    prompts = {name: section.get(name, str, "") for name in section.fields}
    default = settings.get("default_prompt_name", str)
    if default is not None and default not in prompts:
        raise settings.invalid("default_prompt_name", "the name of one of its prompts")
    return replace(spec, prompts=prompts, default_prompt_name=default, dimensions=settings.count("truncate_dim"))
