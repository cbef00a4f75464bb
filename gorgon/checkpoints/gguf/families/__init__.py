"""Translates each of llama.cpp's architectures into one of Gorgon's model families."""

from gguf import GGUFType, Keys

from gorgon.checkpoints.gguf.families.base import Translation
from gorgon.checkpoints.gguf.families.bert import Bert
from gorgon.checkpoints.gguf.families.gemma import Gemma2, Gemma3
from gorgon.checkpoints.gguf.families.gemma4 import Gemma4, Gemma4Assistant
from gorgon.checkpoints.gguf.families.gpt2 import Gpt2
from gorgon.checkpoints.gguf.families.gpt_oss import GptOss
from gorgon.checkpoints.gguf.families.granite import Granite
from gorgon.checkpoints.gguf.families.lfm import Lfm2, Lfm2Moe
from gorgon.checkpoints.gguf.families.llama_like import Llama, Mistral3, Phi2, Phi3, SmolLm3, Starcoder2
from gorgon.checkpoints.gguf.families.mamba import Mamba, Mamba2
from gorgon.checkpoints.gguf.families.nemotron import NemotronH
from gorgon.checkpoints.gguf.families.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Moe
from gorgon.checkpoints.gguf.families.rwkv import Rwkv6, Rwkv7
from gorgon.checkpoints.gguf.header import Header, damaged, quoted
from gorgon.errors import GorgonError

ARCHITECTURES: dict[str, type[Translation]] = {
    "bert": Bert,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4-assistant": Gemma4Assistant,
    "gpt-oss": GptOss,
    "gpt2": Gpt2,
    "granite": Granite,
    "granitehybrid": Granite,
    "granitemoe": Granite,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2Moe,
    "llama": Llama,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "mistral3": Mistral3,
    "nemotron_h": NemotronH,
    "nemotron_h_moe": NemotronH,
    "phi2": Phi2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen3moe": Qwen3Moe,
    "qwen3next": Qwen3Next,
    "rwkv6": Rwkv6,
    "rwkv7": Rwkv7,
    "smollm3": SmolLm3,
    "starcoder2": Starcoder2,
}
_PROJECTOR_ARCHITECTURE = "clip"  # older projectors have no general.type
_NOT_MODELS = {
    GGUFType.MMPROJ: "a multimodal projector (mmproj), not a language model; give the model's own GGUF",
    GGUFType.IMATRIX: "an importance matrix (imatrix), not a model; give the model's own GGUF",
    GGUFType.ADAPTER: "a LoRA adapter in GGUF; give its peft folder, or merge it with llama-export-lora",
}


def translate(header: Header) -> Translation:
    """Returns the model's config and tensors as transformers has them."""
    architecture = known_architecture(header)
    translation = ARCHITECTURES[architecture](header, architecture)
    translation.translate()
    return translation


def known_architecture(header: Header) -> str:
    """Refuses what is no language model of a known family. It reads no tensor."""
    kind = header.metadata.get(Keys.General.TYPE, GGUFType.MODEL)
    architecture = header.metadata.get(Keys.General.ARCHITECTURE)
    if isinstance(kind, str) and kind in _NOT_MODELS:
        raise GorgonError(f"{header.path} is {_NOT_MODELS[kind]}")
    if not isinstance(architecture, str):
        raise damaged(header.path, f"it names no {Keys.General.ARCHITECTURE}")
    if architecture == _PROJECTOR_ARCHITECTURE:
        raise GorgonError(f"{header.path} is {_NOT_MODELS[GGUFType.MMPROJ]}")
    if not header.tensors:
        raise GorgonError(f"{header.path} holds a vocabulary and no weights; give the model's own GGUF")
    if architecture not in ARCHITECTURES:
        raise GorgonError(
            f"{header.path} has the unknown architecture {quoted(architecture)}; "
            f"Gorgon reads GGUFs of {', '.join(ARCHITECTURES)}"
        )
    return architecture
