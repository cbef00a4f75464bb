"""A smaller model with the same tokenizer."""

from dataclasses import replace

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.drafters.base import Drafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import output_rows
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.models import build_model, mixed_layers
from gorgon.errors import GorgonError


class DraftModel(Drafter):
    reads_text = True

    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        super().__init__(shape, target, quantization)
        config = shape.options["config"]
        # Plain q4 loses more in hits than it saves in bytes.
        store = replace(self.store, mixed_layers=mixed_layers(config), stored=shape.options.get("formats", {}))
        model = build_model(config, store)
        if not isinstance(model, Decoder):
            raise GorgonError(f"a {config['model_type']} model is an encoder; choose a draft that generates text")
        self._model = replace(model, vision=None)  # it reads an image's rows as padding
        if self._model.recurrent:
            raise GorgonError(
                f"a {config['model_type']} model cannot be the draft, since its recurrent state "
                "cannot be taken back; choose a draft with attention only, or heads"
            )
        # The two vocabularies may be padded to different sizes.
        self.vocabulary = replace(self.vocabulary, shape=(min(self.vocabulary.shape[0], self._model.vocabulary),))

    def logits(self, g: Graph, level: int) -> Tensor:
        model = self._model
        hidden = output_rows(g, model(g)[0])
        if self.vocabulary.shape[0] == model.vocabulary:
            return model.logits(g, hidden)  # a tied output layer needs no copy
        return self.cut_logits(g, hidden, model, model.output.weight.format)

    def read(self, g: Graph) -> None:
        self._model(g)
