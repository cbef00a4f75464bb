"""Tiny GGUFs of the llama architecture, written by the gguf package."""

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFEndian, GGUFValueType, GGUFWriter, TokenType, dequantize, quantize
from tokenizers import pre_tokenizers

from gorgon.formats.weights import WEIGHT_FORMATS
from tests.support.gguf_blocks import random_rows

TOKENS = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
HEADS = 4
KV_HEADS = 2
EXPERTS = 3
# transformers' names, by llama.cpp's.
NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def llama(kind=Kind.F16, hidden=32, layers=1, experts=False, **kinds):
    """Returns metadata, and tensors as pairs of a type and bytes. `kinds` gives some roles other types."""
    rng = np.random.default_rng(0)

    def matrix(role, *shape):
        own = kinds.get(role, kind)
        if own.name.endswith(("_K", "_XS")):
            rows = random_rows(rng, own, int(np.prod(shape[:-1])), shape[-1], peak=0.1)
            return own, rows.reshape(*shape[:-1], -1)
        return own, quantize(rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32), own)

    def norm():
        return Kind.F32, rng.normal(1, 0.2, hidden).astype(np.float32)

    metadata = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 512,
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": 2 * hidden,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 500.0,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [int(TokenType.CONTROL)] * 2 + [int(TokenType.NORMAL)] * (len(TOKENS) - 2),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
    }
    keys = hidden // HEADS * KV_HEADS
    shapes = {"attn_q": (hidden, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    shapes["attn_output"] = (hidden, hidden)
    mlp = {"ffn_gate": (2 * hidden, hidden), "ffn_up": (2 * hidden, hidden), "ffn_down": (hidden, 2 * hidden)}
    if experts:
        metadata |= {"llama.expert_count": EXPERTS, "llama.expert_used_count": 2}
        mlp = {f"{role}_exps": (EXPERTS, *shape) for role, shape in mlp.items()} | {"ffn_gate_inp": (EXPERTS, hidden)}
    tensors = {"token_embd.weight": matrix("token_embd", len(TOKENS), hidden), "output_norm.weight": norm()}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{role}.weight": norm() for role in ("attn_norm", "ffn_norm")}
        tensors |= {f"blk.{layer}.{role}.weight": matrix(role, *shape) for role, shape in (shapes | mlp).items()}
    return metadata, tensors


def write(path, metadata, tensors, big_endian=False, **options):
    """Keys whose value is None are left out."""
    order = GGUFEndian.BIG if big_endian else GGUFEndian.LITTLE
    writer = GGUFWriter(path, "", endianess=order, **options)
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if key == "general.alignment" and type(value) is int and value > 0:
            writer.data_alignment = value
        if type(value) is int and not -(2**31) <= value < 2**31:
            writer.add_int64(key, value)
        elif value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_transformers(tensors, query_heads=HEADS, kv_heads=KV_HEADS):
    """Returns the floats of a model without experts, by transformers' names and with its order of rows."""
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}
    floats = {}
    for name, (kind, data) in tensors.items():
        values = dequantize(data, kind)
        match name.split("."):
            case ["blk", layer, role, suffix]:
                if heads := {"attn_q": query_heads, "attn_k": kv_heads}.get(role):
                    halves = [half for head in np.split(values, heads) for half in (head[0::2], head[1::2])]
                    values = np.concatenate(halves)
                floats[f"model.layers.{layer}.{NAMES[role]}.{suffix}"] = values
            case [role, suffix]:
                floats[f"{names[role]}.{suffix}"] = values
    return floats


def decoded(codes):
    format = WEIGHT_FORMATS[codes.format]
    values = format.levels(codes.codes) * codes.scales.repeat(format.scale_group, axis=-1)
    return values if codes.offsets is None else values + codes.offsets.repeat(format.scale_group, axis=-1)
