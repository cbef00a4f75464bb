"""What every architecture's translation has: the vocabulary, and ways to present a stored tensor under another name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gguf import MODEL_TENSOR as Role
from gguf import Keys, PoolingType

from gorgon.checkpoints.config_numbers import MOST_LAYERS
from gorgon.checkpoints.embedder_files import POOLING_KEY, RANK
from gorgon.checkpoints.gguf.header import Header, damaged
from gorgon.checkpoints.gguf.settings import Settings
from gorgon.checkpoints.gguf.tensors import StoredTensors, tensor_name
from gorgon.checkpoints.gguf.views import Piece, View, minus_one

BIAS = ".bias"
_POOLING = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken", PoolingType.RANK: RANK}
_TOKEN_IDS = {"bos_token_id": Keys.Tokenizer.BOS_ID, "eos_token_id": Keys.Tokenizer.EOS_ID}


class Translation:
    """Fills `config` and `views` from a header. Each family subclasses this and adds its layers."""

    model_type = ""
    layer_prefix = "model.layers.{}."
    embedding_name = "model.embed_tokens"
    final_norm_name = "model.norm"
    final_norm_role = Role.OUTPUT_NORM
    has_layer_norms: ClassVar[bool] = False  # with biases, in the place of RMSNorms
    norms_plus_one: ClassVar[bool] = False  # whether the converter added 1 to the weights of norms

    def __init__(self, header: Header, architecture: str) -> None:
        self.header = header
        self.settings = Settings(header, architecture)
        self.tensors = StoredTensors(header)
        self.config: dict[str, Any] = {}
        self.views: dict[str, View] = {}
        self.hidden = self.settings.count(Keys.LLM.EMBEDDING_LENGTH)
        self.blocks = self.settings.count(Keys.LLM.BLOCK_COUNT, most=MOST_LAYERS)
        self.layers = self.blocks
        self.context = self.settings.count(Keys.LLM.CONTEXT_LENGTH, least=2)
        self.epsilon = self.settings.number(self.epsilon_key)
        self.settings.ignore(Keys.Attention.LAYERNORM_EPS, Keys.Attention.LAYERNORM_RMS_EPS)

    @property
    def epsilon_key(self) -> str:
        return Keys.Attention.LAYERNORM_EPS if self.has_layer_norms else Keys.Attention.LAYERNORM_RMS_EPS

    def translate(self) -> None:
        self._vocabulary()
        for layer in range(self.layers):
            self.layer(layer, self.layer_prefix.format(layer))
        self.norm(self.final_norm_name, self.final_norm_role, None)
        self.pooling()
        if self.config.get(POOLING_KEY) == RANK:
            self.head()
        self.config |= {"model_type": self.model_type, **self.own_config()}
        self.settings.check_all_read()
        self.tensors.check_all_taken()

    def layer(self, layer: int, prefix: str) -> None:
        raise NotImplementedError

    def own_config(self) -> dict[str, Any]:
        """Returns the family's part of the config. The layers have been checked against the metadata by now."""
        raise NotImplementedError

    def pooling(self) -> None:
        """Notes how the file of an embedder or a reranker pools its hidden states."""
        self.settings.ignore(Keys.Classifier.OUTPUT_LABELS)
        if kind := self.settings.count(Keys.LLM.POOLING_TYPE, 0, least=0, most=max(_POOLING)):
            self.config[POOLING_KEY] = _POOLING[PoolingType(kind)]

    def head(self) -> None:
        """Presents a reranker's head. A decoder's is the output layer's rows for "yes" and "no"."""
        self.linear("score", Role.CLS_OUT, None, (2, self.hidden))

    def has(self, role: Role, layer: int | None = None, suffix: str = ".weight") -> bool:
        return tensor_name(role, layer, suffix) in self.tensors

    def has_bias(self, *roles: Role) -> bool:
        """Returns whether any of those has a bias in any layer. llama.cpp takes each missing one for zeros."""
        return any(self.has(role, layer, BIAS) for layer in range(self.blocks) for role in roles)

    def take(self, role: Role, layer: int | None, shape: tuple[int, ...], suffix: str = ".weight") -> Piece:
        return self.tensors.take(tensor_name(role, layer, suffix), shape)

    def tensor(
        self,
        name: str,
        role: Role,
        layer: int | None,
        shape: tuple[int, ...],
        suffix: str = ".weight",
        undo: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Presents a tensor that is not multiplied as a matrix."""
        self.views[name] = View(shape, [self.take(role, layer, shape, suffix)], undo=undo)

    def bias(self, name: str, role: Role, layer: int | None, size: int) -> None:
        pieces = [self.take(role, layer, (size,), BIAS)] if self.has(role, layer, BIAS) else []
        self.views[name + BIAS] = View((size,), pieces)

    def linear(self, name: str, role: Role, layer: int | None, shape: tuple[int, int], bias: bool = False) -> None:
        self.views[f"{name}.weight"] = View(shape, [self.take(role, layer, shape)], is_matrix=True)
        if bias:
            self.bias(name, role, layer, shape[0])

    def norm(self, name: str, role: Role, layer: int | None, size: int | None = None) -> None:
        size = size or self.hidden
        self.tensor(f"{name}.weight", role, layer, (size,), undo=minus_one if self.norms_plus_one else None)
        if self.has_layer_norms:
            self.bias(name, role, layer, size)

    def reorder(self, name: str, order: np.ndarray) -> None:
        """Says where each row of a presented tensor is stored."""
        if view := self.views.get(name):
            self.views[name] = replace(view, pieces=[replace(piece, order=order) for piece in view.pieces])

    def _vocabulary(self) -> None:
        size = self.tensors.rows(tensor_name(Role.TOKEN_EMBD))
        tokens = self.header.metadata.get(Keys.Tokenizer.LIST)
        if isinstance(tokens, list) and len(tokens) > size:
            raise damaged(self.header.path, f"it has {len(tokens):,} tokens, and embeddings for {size:,}")
        self.linear(self.embedding_name, Role.TOKEN_EMBD, None, (size, self.hidden))
        if self.has(Role.OUTPUT):
            self.linear("lm_head", Role.OUTPUT, None, (size, self.hidden))
        # A family's default ids belong to another vocabulary.
        self.config |= {"vocab_size": size, "tie_word_embeddings": not self.has(Role.OUTPUT), "pad_token_id": None}
        for name, key in _TOKEN_IDS.items():
            token = self.header.metadata.get(key)
            self.config[name] = token if type(token) is int and 0 <= token < size else None
