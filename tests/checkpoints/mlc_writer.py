"""Converts a transformers model as `mlc_llm convert_weight` and `gen_config` do. TVM writes the shards."""

import json
import re

import numpy as np
from safetensors.numpy import load_file
from tvm.contrib import tvmjs

from tests.support import tiny

KEPT_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "rms_norm_eps", "vocab_size"),
    *("num_key_value_heads", "head_dim", "hidden_activation", "query_pre_attn_scalar", "attn_logit_softcapping"),
    *("final_logit_softcapping", "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("shared_expert_intermediate_size", "norm_topk_prob", "decoder_sparse_step"),
)
CONVERSATION = {
    "name": "two-separators",
    "system_template": "[SYS]{system_message}[/SYS]\n",
    "system_message": 'Be "brief".',
    "system_prefix_token_ids": [0],
    "add_role_after_system_message": False,
    "roles": {"user": "[INST]", "assistant": "[/INST]", "tool": "[INST]"},
    "role_templates": {"user": "<{user_message}>", "assistant": "{assistant_message}"},
    "seps": [" ", "</s>"],
    "role_content_sep": " ",
    "role_empty_sep": "\n",
    "stop_token_ids": [77],
}


def convert(model, folder, quantization="q0f32"):
    """Returns the tensors as MLC computes with them, under MLC's names."""
    tiny.save(model, folder)
    family = model.config.model_type
    tensors = mlc_tensors(load_file(folder / "model.safetensors"), family)
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (folder / name).unlink()
    dtype = np.float16 if "f16" in quantization else np.float32
    stored, meant = {}, {}
    for name, values in tensors.items():
        values = values.astype(dtype)
        if quantization.startswith("q0") or values.ndim == 1 or name.endswith(".gate.weight"):
            stored[name], meant[name] = values, values.astype(np.float32)
            continue
        words, scales, meant[name] = quantise(values)
        if quantization == "q4f16_0" and values.ndim == 2 and not re.search("embed_tokens|embd", name):
            words, scales = words.T.copy(), scales.T.copy()
        stored[name.replace(".weight", ".q_weight")], stored[name.replace(".weight", ".q_scale")] = words, scales
    encoding = "raw" if quantization == "q0f32" else "f32-to-bf16"
    tvmjs.dump_tensor_cache(stored, str(folder), encoding, shard_cap_mb=0.05, show_progress=False)
    (folder / "mlc-chat-config.json").write_text(json.dumps(chat_config(model.config, quantization)))
    return meant


def quantise(values):
    inputs = values.shape[-1]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -inputs % 32)])
    groups = padded.reshape(*values.shape[:-1], -1, 32)
    scales = np.abs(groups).max(-1) / values.dtype.type(7)
    levels = np.clip(np.rint(groups / scales[..., None] + 7), 0, 14).astype(np.uint32)
    words = sum(levels[..., index::8] << np.uint32(4 * index) for index in range(8)).reshape(*values.shape[:-1], -1)
    meant = (levels.astype(np.float32) - 7) * scales[..., None].astype(np.float32)
    return words.astype(np.uint32), scales, meant.reshape(padded.shape)[..., :inputs]


def mlc_tensors(tensors, family):
    def join(parts, joined):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], joined)] = np.concatenate(pieces)

    def stack(part, stacked):
        for name in [name for name in tensors if f".experts.0.{part}." in name]:
            names = [name.replace("experts.0", f"experts.{expert}") for expert in range(100)]
            pieces = [tensors.pop(name) for name in names if name in tensors]
            tensors[name.replace(f"experts.0.{part}", stacked)] = np.stack(pieces)

    if family != "gemma3_text":
        join(("q_proj", "k_proj", "v_proj"), "c_attn" if family.startswith("qwen") else "qkv_proj")
    join(("gate_proj", "up_proj"), "gate_up_proj")
    join(("w1", "w3"), "w13")
    for part, stacked in {"gate_up_proj": "moe_gate_up_proj", "down_proj": "moe_down_proj"}.items():
        stack(part, stacked)
    stack("w13", "e1_e3")
    stack("w2", "e2")
    renames = {
        "phi3": {
            "model.embed_tokens": "transformer.embd",
            "model.layers": "transformer.h",
            "model.norm": "transformer.norm",
            "input_layernorm": "ln",
            "self_attn.o_proj": "mixer.out_proj",
            "self_attn": "mixer",
        },
        "gemma3_text": {"model.": "language_model.model."},
        "mixtral": {"block_sparse_moe": "moe"},
    }.get(family, {})
    renamed = {}
    for name, values in tensors.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        renamed[name] = values + 1 if family.startswith("gemma") and "norm" in name else values
    return renamed


def chat_config(config, quantization):
    family, rope = config.model_type, config.rope_parameters
    rope = dict(rope.get("full_attention", rope))
    model = {key: value for key in KEPT_KEYS if (value := getattr(config, key, None)) is not None}
    model |= {"position_embedding_base": rope.pop("rope_theta"), "context_window_size": config.max_position_embeddings}
    model |= {"prefill_chunk_size": 128, "tensor_parallel_shards": 1, "max_batch_size": 80}
    if rope["rope_type"] != "default":
        model["rope_scaling"] = rope
    if family == "mistral":
        model |= {"sliding_window_size": config.sliding_window, "context_window_size": -1, "attention_sink_size": 4}
    elif family == "gemma2":
        model["sliding_window"] = config.sliding_window
    elif family == "gemma3_text":
        text = {**model, "sliding_window_size": config.sliding_window, "kwargs": {"rope_local_base_freq": 10000}}
        model = {"vocab_size": text.pop("vocab_size"), "text_config": text, "is_text_model": True}
    else:
        model["tie_word_embeddings"] = config.tie_word_embeddings
    return {
        "version": "0.1.0",
        "model_type": family,
        "quantization": quantization,
        "model_config": model,
        "context_window_size": model.get("context_window_size", -1),
        "temperature": 0.0,
        "top_p": 0.9,
        "conv_template": CONVERSATION,
        "eos_token_id": tiny.EOS,
    }
