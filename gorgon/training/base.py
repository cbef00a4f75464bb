"""What training needs to know about the base model."""

import math
from functools import cached_property

import torch
from torch import Tensor

from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.config_numbers import check_numbers
from gorgon.checkpoints.embedders import tasks_of
from gorgon.errors import GorgonError
from gorgon.formats.embedder import check_task
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.training.heads import Shape

EAGLE3_MIN_LAYERS = 7  # with fewer, the three tapped layers are not distinct and in order
_USUAL_HEAD_DIM = 64  # for a model without attention
_MLP_ALIGNMENT = 64


class Base:
    """The model that the heads will draft for."""

    def __init__(self, model: str) -> None:
        self.checkpoint = Checkpoint.open(model)
        self.name = self.checkpoint.name
        check_task(self.name, tasks_of(self.checkpoint), "generate")
        check_numbers(self.checkpoint.config, f"the config.json of {self.name}")
        self.config = text_config(self.checkpoint.config)
        self.tokenizer = Tokenizer(self.checkpoint.text_folder)
        self.fingerprint = self.checkpoint.fingerprint()
        self.logit_scale = 1 / self.config.get("logits_scaling", 1)
        self.longest_context: int | None = self.config.get("max_position_embeddings") or self.config.get("n_positions")

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.checkpoint.shapes.values()))

    @cached_property
    def _embedding_name(self) -> str:
        # A tied model may be saved with its output layer alone.
        if name := self.checkpoint.embedding_name or self.checkpoint.output_name:
            return name
        raise GorgonError(f"{self.name} has no token embedding; give a causal language model that Gorgon runs")

    def matrices(self, device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the embedding and the output layer."""
        embedding = torch.tensor(self.checkpoint.read(self._embedding_name), dtype=dtype, device=device)
        name = self.checkpoint.output_name
        if not (name and self.checkpoint.differ(name, self._embedding_name)):
            return embedding, embedding
        return embedding, torch.tensor(self.checkpoint.read(name), dtype=dtype, device=device)

    def tapped_layers(self, kind: str) -> tuple[int, ...]:
        """Returns the layers whose inputs the heads read: for EAGLE-3, a low, a middle and a high one."""
        if kind != "eagle3":
            return ()
        layers = self.config.get("num_hidden_layers") or self.config.get("n_layer", 0)
        if layers < EAGLE3_MIN_LAYERS:
            raise GorgonError(
                f"EAGLE-3 needs a model of {EAGLE3_MIN_LAYERS} layers or more and {self.name} has {layers}; "
                "use --kind chained"
            )
        return 2, layers // 2, layers - 3

    def shape(self, kind: str, depth: int, intermediate_size: int | None) -> Shape:
        config = self.config
        vocab_size, hidden_size = self.checkpoint.shapes[self._embedding_name]
        heads = config.get("num_attention_heads") or max(hidden_size // _USUAL_HEAD_DIM, 1)
        rope = config.get("rope_parameters") or {}
        mlp_size = 2 * hidden_size if kind == "eagle3" else hidden_size
        return Shape(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size or math.ceil(mlp_size / _MLP_ALIGNMENT) * _MLP_ALIGNMENT,
            depth=depth,
            vocab_size=vocab_size,
            attention_heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or hidden_size // heads,
            rope_theta=float(rope.get("rope_theta") or config.get("rope_theta") or 10000),
            rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        )
