"""The heads that lie among a checkpoint's own weights, as layers over one pooled hidden state."""

from dataclasses import replace

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.embedder_files import ENCODER_HEADS, is_encoder
from gorgon.checkpoints.embedders.settings import Settings
from gorgon.errors import GorgonError
from gorgon.formats.embedder import Dense, EmbedderSpec, HeadActivation


def with_classifier(spec: EmbedderSpec, checkpoint: Checkpoint) -> EmbedderSpec:
    """Adds the head of transformers' sequence classification, with one label."""
    config = checkpoint.config
    if is_encoder(config):
        inner, outer = ENCODER_HEADS[config["model_type"]]
        hidden = spec.hidden
        head = (read_dense(checkpoint, inner, hidden, hidden, "tanh"), read_dense(checkpoint, outer, 1, hidden))
        return replace(spec, pooling=("cls",), head=head)
    # A decoder is scored at its last token that is not padding.
    padding = Settings(text_config(config), f"the config.json of {checkpoint.name}").get("pad_token_id", int)
    score = read_dense(checkpoint, "score", 1, spec.hidden)
    return replace(spec, pooling=("lasttoken",), head=(score,), skipped_end=padding)


def with_first_less_second(spec: EmbedderSpec, checkpoint: Checkpoint) -> EmbedderSpec:
    """Adds the head that llama.cpp's converter cuts from an output layer: the rows of "yes" and "no"."""
    both = read_dense(checkpoint, "score", 2, spec.hidden)
    head = Dense(both.weight[:1] - both.weight[1:], both.bias[:1] - both.bias[1:])
    return replace(spec, pooling=("lasttoken",), head=(head,), template_variables={"chat_template": "rerank"})


def with_logit_score(spec: EmbedderSpec, checkpoint: Checkpoint, settings: Settings) -> EmbedderSpec:
    """Adds the logit of one token less that of another, which is one row made from the output layer."""
    config = Settings(text_config(checkpoint.config), f"the config.json of {checkpoint.name}")
    if config.fields.get("final_logit_softcapping"):
        raise config.refusal("final_logit_softcapping")
    name = checkpoint.output_name or checkpoint.embedding_name
    if name is None or is_encoder(checkpoint.config):
        raise GorgonError(f"{checkpoint.name} has no output layer for its LogitScore module; download it again")
    bias_name = name.removesuffix("weight") + "bias"
    size = checkpoint.shapes[name][0]

    def logit(key: str) -> tuple[np.ndarray, np.ndarray]:
        token = settings.get(key, int)
        if token not in range(size):
            raise settings.invalid(key, f"a token id below {size}")
        row = slice(token, token + 1)
        bias = checkpoint.read(bias_name, row) if bias_name in checkpoint.shapes else np.zeros(1, np.float32)
        return checkpoint.read(name, row), bias

    weight, bias = logit("true_token_id")
    if settings.fields.get("false_token_id") is not None:
        false_weight, false_bias = logit("false_token_id")
        weight = weight - false_weight
        bias = bias - false_bias
    scaling = config.fields.get("logits_scaling") or 1
    return replace(spec, pooling=("lasttoken",), head=(Dense(weight / scaling, bias / scaling),))


def read_dense(
    checkpoint: Checkpoint, layer: str, outputs: int, inputs: int, activation: HeadActivation = "identity"
) -> Dense:
    """Reads a linear layer, which may be under the base model's prefix, and may have no bias."""
    prefix = next((each for each in ("", "bert.") if f"{each}{layer}.weight" in checkpoint.shapes), "")

    def read(suffix: str, shape: tuple[int, ...]) -> np.ndarray:
        values = checkpoint.read(f"{prefix}{layer}.{suffix}")
        if values.shape != shape:
            raise GorgonError(
                f"'{layer}.{suffix}' in {checkpoint.name} has shape {list(values.shape)} where {list(shape)} is "
                "needed; check that the files belong together, and that a reranker has one label"
            )
        return values

    has_bias = f"{prefix}{layer}.bias" in checkpoint.shapes
    bias = read("bias", (outputs,)) if has_bias else np.zeros(outputs, np.float32)
    return Dense(read("weight", (outputs, inputs)), bias, activation)
