"""Names a model and checks its sources without loading it. From the Hub, only small files and headers are read."""

import os

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedders import tasks_of, tasks_of_gguf
from gorgon.checkpoints.hub import locate
from gorgon.checkpoints.sources import is_gone, spellings_of
from gorgon.compiler.models import check_family
from gorgon.formats.embedder import Tasks, stored_tasks
from gorgon.packaging.jit.build import check_settings
from gorgon.packaging.jit.loads import Load
from gorgon.packaging.jit.preflight import undownloaded_gguf
from gorgon.packaging.jit.recording import source_names
from gorgon.packaging.jit.sourceless import loads_of
from gorgon.runtime.config import NO_DRAFT, EngineConfig, check_draft


def model_name(model: str | os.PathLike[str]) -> str:
    """Returns the name that the model's engine will have."""
    if converted := _converted_load(EngineConfig(model=model)):
        return converted.title
    if contents := undownloaded_gguf(model):
        return str(contents.name)
    return Checkpoint.open(model, weights=False).name


def check_sources(config: EngineConfig) -> Tasks:
    """Raises what a load would about a misspelt name or setting, or a family that Gorgon lacks. Returns the tasks."""
    check_settings(config.quantization, config.speculation, config.kv_cache)
    check_draft(config.speculation, config.draft)
    if converted := _converted_load(config):
        return stored_tasks(Cache().folder / converted.text)
    if contents := undownloaded_gguf(config.model):
        from gorgon.checkpoints.gguf.remote import check_remote_model  # `gguf` is slow to import

        tasks = tasks_of_gguf(check_remote_model(contents))
        if config.adapter:  # which opens only on a base that is downloaded
            locate(config.adapter, weights=False)
    else:
        checkpoint = Checkpoint.open(config.model, weights=False, adapter=config.adapter)
        check_family(checkpoint.config, checkpoint.name)
        tasks = tasks_of(checkpoint)
    if config.draft and config.draft != NO_DRAFT and not undownloaded_gguf(config.draft):
        locate(config.draft, weights=False)
    return tasks


def _converted_load(config: EngineConfig) -> Load | None:
    """Returns an earlier load that can stand in for sources that are gone."""
    gone = {role: name for role, name in source_names(config).items() if is_gone(name)}
    if not gone:
        return None
    cache = Cache()
    named = [spellings_of(name) for role, name in gone.items() if role != "base"]  # the adapter tells its base
    for load in loads_of(config, cache):
        known = {spelling for source in load.sources.values() for spelling in source.spellings}
        if all(spellings & known for spellings in named) and load.has_its_weights(cache):
            return load
    return None
