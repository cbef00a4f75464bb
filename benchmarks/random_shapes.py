"""Decode and prefill against llama.cpp, both on the same GGUF files of random weights in published models' shapes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import ClassVar

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter, TokenType
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.alternating import VERSUS, versus_decode, versus_prefill
from benchmarks.llama_cpp import FORMATS
from benchmarks.page import Table
from benchmarks.random_gguf import TYPES, Shape, Tensors, finish_with, layer_tensors
from benchmarks.settings import Settings
from gorgon.home import gorgon_home

# Half the usual lengths, since these models are large.
_DECODE = 32
_PREFILL = 256
_UNROTATED = 1e30  # the RoPE factor by which llama.cpp stops a pair from turning


@dataclass(frozen=True)
class Lfm2:
    """LFM2-1.2B."""

    architecture: ClassVar[str] = "lfm2"
    vocabulary: int = 65536
    hidden: int = 2048
    width: int = 8192
    layers: int = 16
    attention_layers: tuple[int, ...] = (2, 5, 8, 10, 12, 14)
    heads: int = 32
    kv_heads: int = 8
    taps: int = 3

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_context_length(128000)
        writer.add_feed_forward_length(self.width)
        writer.add_head_count_kv([self.kv_heads * (layer in self.attention_layers) for layer in range(self.layers)])
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_shortconv_l_cache(self.taps)

    def tensors(self, matrix: Type, output: Type) -> Tensors:
        hidden = self.hidden
        head_size = hidden // self.heads
        yield "token_embd", (self.vocabulary, hidden), output
        yield "token_embd_norm", (hidden,), Type.F32
        for layer in range(self.layers):
            floats: dict[str, Shape] = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
            matrices = _mlp(hidden, self.width)
            if layer in self.attention_layers:
                floats |= {"attn_q_norm": (head_size,), "attn_k_norm": (head_size,)}
                matrices |= dict.fromkeys(["attn_q", "attn_output"], (hidden, hidden))
                matrices |= dict.fromkeys(["attn_k", "attn_v"], (self.kv_heads * head_size, hidden))
            else:
                floats["shortconv.conv"] = (hidden, self.taps)
                matrices |= {"shortconv.in_proj": (3 * hidden, hidden), "shortconv.out_proj": (hidden, hidden)}
            yield from layer_tensors(layer, floats, matrices, matrix)


@dataclass(frozen=True)
class Gemma4:
    """The text model of Gemma 4 E2B. It has one K/V head, and its layers without K/V of their own have wider MLPs."""

    architecture: ClassVar[str] = "gemma4"
    vocabulary: int = 262144
    hidden: int = 1536
    width: int = 6144
    layers: int = 35
    layers_with_kv: int = 15
    period: int = 5  # of the layers with full attention
    heads: int = 8
    sliding_head_size: int = 256
    full_head_size: int = 512
    per_layer: int = 256  # the width of a layer's own embedding

    def describe(self, writer: GGUFWriter) -> None:
        layers = range(self.layers)
        writer.add_context_length(131072)
        writer.add_feed_forward_length([self._width(layer) for layer in layers])
        writer.add_head_count_kv(1)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_key_length(self.full_head_size)
        writer.add_value_length(self.full_head_size)
        writer.add_rope_dimension_count(self.full_head_size)
        writer.add_key_length_swa(self.sliding_head_size)
        writer.add_value_length_swa(self.sliding_head_size)
        writer.add_rope_dimension_count_swa(self.sliding_head_size)
        writer.add_rope_freq_base_swa(1e4)
        writer.add_sliding_window(512)
        writer.add_sliding_window_pattern([self._slides(layer) for layer in layers])
        writer.add_shared_kv_layers(self.layers - self.layers_with_kv)
        writer.add_embedding_length_per_layer_input(self.per_layer)
        writer.add_final_logit_softcapping(30.0)
        factors = np.full(self.full_head_size // 2, _UNROTATED, np.float32)
        factors[: len(factors) // 4] = 1
        writer.add_tensor("rope_freqs.weight", factors)

    def tensors(self, matrix: Type, output: Type) -> Tensors:
        hidden = self.hidden
        yield "token_embd", (self.vocabulary, hidden), output
        yield "per_layer_token_embd", (self.vocabulary, self.layers * self.per_layer), output
        yield "per_layer_model_proj", (self.layers * self.per_layer, hidden), Type.F16  # llama-quantize leaves it
        yield "per_layer_proj_norm", (self.per_layer,), Type.F32
        yield "output_norm", (hidden,), Type.F32
        for layer in range(self.layers):
            head_size = self.sliding_head_size if self._slides(layer) else self.full_head_size
            queries = self.heads * head_size
            norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"]
            floats: dict[str, Shape] = dict.fromkeys(norms, (hidden,))
            floats |= {"attn_q_norm": (head_size,), "layer_output_scale": (1,)}
            matrices = _mlp(hidden, self._width(layer))
            matrices |= {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
            matrices |= {"inp_gate": (self.per_layer, hidden), "proj": (hidden, self.per_layer)}
            if layer < self.layers_with_kv:
                floats["attn_k_norm"] = (head_size,)
                matrices |= dict.fromkeys(["attn_k", "attn_v"], (head_size, hidden))
            yield from layer_tensors(layer, floats, matrices, matrix)

    def _slides(self, layer: int) -> bool:
        return (layer + 1) % self.period != 0

    def _width(self, layer: int) -> int:
        return self.width if layer < self.layers_with_kv else 2 * self.width


MODELS: dict[str, Lfm2 | Gemma4] = {"LFM2-1.2B": Lfm2(), "Gemma 4 E2B": Gemma4()}


def _mlp(hidden: int, width: int) -> dict[str, Shape]:
    return {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}


def write(path: Path, model: Lfm2 | Gemma4, quantization: str) -> None:
    """The vocabulary is a token for each byte, and then fillers."""
    writer = GGUFWriter(path, model.architecture)
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_rope_freq_base(1e6)
    model.describe(writer)

    tokens = ["<s>", "</s>", *sorted(ByteLevel.alphabet()), "ab"]
    tokens += [f"t{token}" for token in range(len(tokens), model.vocabulary)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL] * 2 + [TokenType.NORMAL] * (len(tokens) - 2))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    finish_with(writer, model.tensors(*TYPES[quantization]))


def cached_file(model: Lfm2 | Gemma4, quantization: str) -> Path:
    path = gorgon_home() / "peer" / f"random-{model.architecture}-{FORMATS[quantization]}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"unfinished-{os.getpid()}.gguf")
        write(unfinished, model, quantization)
        unfinished.rename(path)
    return path


def tables(settings: Settings) -> Iterator[Table]:
    rows = []
    for (name, model), (quantization, kind) in product(MODELS.items(), FORMATS.items()):
        gguf = cached_file(model, quantization)
        with settings.engine(str(gguf), "auto") as engine:
            decode = versus_decode(settings, engine, gguf, settings.rounds(3), _DECODE)
            prefill = versus_prefill(settings, engine, gguf, settings.rounds(1), _PREFILL)
        rows += [decode.row("decode", name, kind), prefill.row("prefill", name, kind)]
        yield Table("shapes", VERSUS, rows)
