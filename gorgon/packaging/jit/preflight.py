"""Finds out what a model lacks before its first load spends a download and a compilation on it."""

import os

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedders import tasks_of
from gorgon.checkpoints.hub.download import newest_contents
from gorgon.checkpoints.hub.names import hub_name
from gorgon.checkpoints.hub.snapshots import Contents, cached_contents
from gorgon.checkpoints.sources import spellings_of
from gorgon.compiler.models import check_family
from gorgon.formats.bundle import is_bundle
from gorgon.formats.embedder import check_task
from gorgon.packaging.jit.loads import read_loads
from gorgon.runtime.text.tokenizer import Tokenizer


def lacks_chat_template(model: str, adapter: str | None) -> bool:
    """Returns True if the model's small files, or its GGUF header, show that it has no chat template.

    A bundle or a model that has run before is not examined: it loads at once, perhaps offline or without its source.
    """
    if is_bundle(model) or _has_run(model):
        return False
    if contents := undownloaded_gguf(model):
        from gorgon.checkpoints.gguf.remote import has_remote_template  # `gguf` is slow to import

        # An adapter may bring a template, but opens only on a base that is downloaded.
        return adapter is None and not has_remote_template(contents)
    checkpoint = Checkpoint.open(model, weights=False, adapter=adapter)
    # These faults come first, since raw text would not cure them.
    check_family(checkpoint.config, checkpoint.name)
    check_task(checkpoint.name, tasks_of(checkpoint), "generate")
    checkpoint.check_text()
    return not Tokenizer(checkpoint.text_folder).has_chat_template


def undownloaded_gguf(model: str | os.PathLike[str]) -> Contents | None:
    """Returns what the Hub has, if `model` names a GGUF file there which opening it would download whole."""
    name = hub_name(model)
    if name is None or ((cached := cached_contents(name)) and cached.has_files(weights=False)):
        return None
    contents = newest_contents(name)
    return contents if contents.gguf else None


def _has_run(model: str) -> bool:
    spellings = spellings_of(model)
    return any(spellings.intersection(load.sources["model"].spellings) for load in read_loads(Cache()))
