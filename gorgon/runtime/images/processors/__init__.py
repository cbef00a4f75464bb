"""Each family's image processor, which gives the pixels and the prompt text that transformers' Pillow one gives."""

from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.images import read_settings
from gorgon.runtime.images.base import ImageProcessor
from gorgon.runtime.images.processors.gemma3 import Gemma3Processor
from gorgon.runtime.images.processors.gemma4 import Gemma4Processor, Gemma4UnifiedProcessor
from gorgon.runtime.images.processors.idefics3 import Idefics3Processor
from gorgon.runtime.images.processors.patches import PatchProcessor
from gorgon.runtime.images.processors.phi3_v import Phi3VisionProcessor
from gorgon.runtime.images.processors.qwen3_5 import Qwen35Processor
from gorgon.runtime.images.reading import check_pillow
from gorgon.runtime.text.tokenizer import Tokenizer

PROCESSORS: dict[str, type[PatchProcessor]] = {
    "idefics3": Idefics3Processor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4UnifiedProcessor,
    "qwen3_5": Qwen35Processor,
    "phi3_v": Phi3VisionProcessor,
}


def load_processor(files: ModelFiles, tokenizer: Tokenizer) -> ImageProcessor | str:
    """Returns the model's processor, or the error message for an image that is sent to it. It imports no Pillow."""
    manifest = files.manifest
    if manifest.image_refusal:
        return manifest.image_refusal
    try:
        settings = read_settings(files.text)
        if settings is None or manifest.encoder is None:
            return f"{files.name} takes only text; leave out the images, or use a model that sees them"
        if settings.processor not in PROCESSORS:
            return f"{files.name} has an image processor, {settings.processor}, that this Gorgon lacks; upgrade Gorgon"
        check_pillow()
        return PROCESSORS[settings.processor](settings, tokenizer, manifest.encoder.rows)
    except GorgonError as error:
        return str(error)
