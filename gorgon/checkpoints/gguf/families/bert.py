"""BERT. The converter writes RoBERTa and XLM-RoBERTa as BERT too, with their unused first positions cut off."""

from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.embedder_files import POOLING_KEY, RANK
from gorgon.checkpoints.gguf.families.base import BIAS, Translation
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View
from gorgon.errors import GorgonError

_PROJECTIONS = {"query": Role.ATTN_Q, "key": Role.ATTN_K, "value": Role.ATTN_V}


class Bert(Translation):
    model_type = "bert"
    layer_prefix = "encoder.layer.{}."
    embedding_name = "embeddings.word_embeddings"
    final_norm_name = "embeddings.LayerNorm"
    final_norm_role = Role.TOKEN_EMBD_NORM
    has_layer_norms = True

    def translate(self) -> None:
        self._width = self.tensors.rows(tensor_name(Role.FFN_UP, 0))
        self._types = self.tensors.rows(tensor_name(Role.TOKEN_TYPES))
        self.linear("embeddings.position_embeddings", Role.POS_EMBD, None, (self.context, self.hidden))
        self.linear("embeddings.token_type_embeddings", Role.TOKEN_TYPES, None, (self._types, self.hidden))
        if self.settings.flag(Keys.Attention.CAUSAL, False):
            raise self.settings.refusal(Keys.Attention.CAUSAL)
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        hidden = self.hidden
        self._projections(layer, f"{prefix}attention.self.")
        self.linear(f"{prefix}attention.output.dense", Role.ATTN_OUT, layer, (hidden, hidden), bias=True)
        self.norm(f"{prefix}attention.output.LayerNorm", Role.ATTN_OUT_NORM, layer)
        self.linear(f"{prefix}intermediate.dense", Role.FFN_UP, layer, (self._width, hidden), bias=True)
        self.linear(f"{prefix}output.dense", Role.FFN_DOWN, layer, (hidden, self._width), bias=True)
        self.norm(f"{prefix}output.LayerNorm", Role.LAYER_OUT_NORM, layer)

    def pooling(self) -> None:
        """A file with a head of one label reranks, whether or not it says so. Any other has its mean taken."""
        super().pooling()
        self.config.setdefault(POOLING_KEY, "mean")
        if self.has(Role.CLS_OUT) and self.tensors.rows(tensor_name(Role.CLS_OUT)) == 1:
            self.config[POOLING_KEY] = RANK
        if self.config[POOLING_KEY] != RANK:
            self.tensors.ignore("cls.")

    def head(self) -> None:
        if not self.has(Role.CLS):
            raise GorgonError(
                f"{self.header.path} lacks the pooler before its classifier (cls.weight), which llama.cpp's converter "
                "drops from BERT, so its scores would be wrong; use the model's Hugging Face checkpoint"
            )
        self.linear("pooler.dense", Role.CLS, None, (self.hidden, self.hidden), bias=True)
        self.linear("classifier", Role.CLS_OUT, None, (1, self.hidden), bias=True)

    def own_config(self) -> dict[str, Any]:
        heads = self.settings.count(Keys.Attention.HEAD_COUNT)
        if self.hidden % heads:
            raise self.settings.invalid(Keys.Attention.HEAD_COUNT, f"a divisor of the width {self.hidden:,}")
        implied = {
            Keys.Attention.HEAD_COUNT_KV: heads,
            Keys.Attention.KEY_LENGTH: self.hidden // heads,
            Keys.Attention.VALUE_LENGTH: self.hidden // heads,
        }
        for key, value in implied.items():
            if self.settings.count(key, value) != value:
                raise self.settings.refusal(key)
        return {
            "hidden_size": self.hidden,
            "intermediate_size": self._width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "max_position_embeddings": self.context,
            "type_vocab_size": self._types,
            "layer_norm_eps": self.epsilon,
        }

    def _projections(self, layer: int, prefix: str) -> None:
        hidden = self.hidden
        if not self.has(Role.ATTN_QKV, layer):
            for name, role in _PROJECTIONS.items():
                self.linear(prefix + name, role, layer, (hidden, hidden), bias=True)
            return
        for suffix, inputs in ((".weight", (hidden,)), (BIAS, ())):
            pieces = self.take(Role.ATTN_QKV, layer, (3 * hidden, *inputs), suffix).split([hidden] * 3)
            for name, piece in zip(_PROJECTIONS, pieces, strict=True):
                self.views[prefix + name + suffix] = View((hidden, *inputs), [piece], is_matrix=bool(inputs))
