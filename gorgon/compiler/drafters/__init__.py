"""Neural drafters, one module per kind. Lookup needs no weights and is part of every library."""

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.drafters.assistant import Assistant
from gorgon.compiler.drafters.base import Drafter
from gorgon.compiler.drafters.block import BlockDrafter
from gorgon.compiler.drafters.chained import ChainedHeads
from gorgon.compiler.drafters.eagle3 import Eagle3
from gorgon.compiler.drafters.medusa import MedusaHeads
from gorgon.compiler.drafters.model import DraftModel
from gorgon.compiler.drafters.mtp import MtpLayer
from gorgon.compiler.layers.decoder import Decoder

_KINDS: dict[str, type[Drafter]] = {
    "medusa": MedusaHeads,
    "chained": ChainedHeads,
    "eagle3": Eagle3,
    "mtp": MtpLayer,
    "assistant": Assistant,
    "block": BlockDrafter,
    "model": DraftModel,
}


def build_drafter(shape: DrafterShape, target: Decoder, quantization: str) -> Drafter:
    return _KINDS[shape.kind](shape, target, quantization)
