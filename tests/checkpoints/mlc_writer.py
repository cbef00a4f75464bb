"""Converts a transformers model as `mlc_llm convert_weight` and `gen_config` do. TVM writes the shards."""

import json
import re

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file
from tvm.contrib import tvmjs

from tests.support import tiny

KEPT_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "rms_norm_eps", "vocab_size"),
    *("num_key_value_heads", "head_dim", "hidden_activation", "query_pre_attn_scalar", "attn_logit_softcapping"),
    *("final_logit_softcapping", "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("shared_expert_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "layer_norm_eps"),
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
    dtype = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}[quantization[2:].partition("_")[0]]
    stored, meant = {}, {}
    for name, values in tensors.items():
        values = values.astype(dtype)
        embeds = re.search("embed_tokens|embd", name)
        left_out = quantization == "q4f16_2" and (embeds or "lm_head" in name)
        if quantization.startswith("q0") or left_out or values.ndim == 1 or name.endswith(".gate.weight"):
            stored[name], meant[name] = values, values.astype(np.float32)
            continue
        words, scales, meant[name] = quantise(values, bits=int(quantization[1]))
        if quantization.endswith("_0") and values.ndim == 2 and not embeds:
            words, scales = words.T.copy(), scales.T.copy()
        stored[name.replace(".weight", ".q_weight")], stored[name.replace(".weight", ".q_scale")] = words, scales
    encoding = "raw" if quantization == "q0f32" else "f32-to-bf16"
    tvmjs.dump_tensor_cache(stored, str(folder), encoding, shard_cap_mb=0.05, show_progress=False)
    (folder / "mlc-chat-config.json").write_text(json.dumps(chat_config(model.config, quantization)))
    return meant


def quantise(values, bits):
    group, per_word, zero = {3: (40, 10, 3), 4: (32, 8, 7)}[bits]
    inputs = values.shape[-1]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -inputs % group)])
    groups = padded.reshape(*values.shape[:-1], -1, group)
    scales = np.abs(groups).max(-1) / values.dtype.type(zero)
    levels = np.clip(np.rint((groups / scales[..., None]).astype(np.float32) + zero), 0, 2 * zero).astype(np.uint32)
    words = sum(levels[..., index::per_word] << np.uint32(bits * index) for index in range(per_word))
    words = words.reshape(*values.shape[:-1], -1)
    meant = (levels.astype(np.float32) - zero) * scales[..., None].astype(np.float32)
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
        "phi": {
            "lm_head": "lm_head.linear",
            "model.final_layernorm": "lm_head.ln",
            "model.embed_tokens": "transformer.embd",
            "model.layers": "transformer.h",
            "input_layernorm": "ln",
            "self_attn.dense": "mixer.out_proj",
            "self_attn.qkv_proj": "mixer.Wqkv",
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


def as_phi_msft(folder):
    """Gives a converted Phi the config that MLC writes for Microsoft's first checkpoints, such as its own phi-2."""
    path = folder / "mlc-chat-config.json"
    fields = json.loads(path.read_text())
    phi = fields["model_config"]
    head_dim = phi["hidden_size"] // phi["num_attention_heads"]
    fields["model_type"] = "phi-msft"
    fields["model_config"] = {
        "model_type": "phi-msft",
        "n_positions": phi["context_window_size"],
        "n_embd": phi["hidden_size"],
        "n_layer": phi["num_hidden_layers"],
        "n_inner": phi["intermediate_size"],
        "n_head": phi["num_attention_heads"],
        "n_head_kv": phi["num_key_value_heads"],
        "head_dim": head_dim,
        "rotary_dim": int(head_dim * phi["partial_rotary_factor"]),
        "layer_norm_epsilon": phi["layer_norm_eps"],
        **{key: phi[key] for key in ("vocab_size", "position_embedding_base", "context_window_size")},
    }
    path.write_text(json.dumps(fields))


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
    elif family == "phi":
        model["partial_rotary_factor"] = rope["partial_rotary_factor"]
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
