"""llama.cpp's CUDA build as the peer, on GGUF files of random weights."""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.random_gguf import TYPES, Shape, Tensors, finish_with, layer_tensors

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe"}


def write_random_gguf(path: Path, config: Mapping[str, Any], quantization: str) -> None:
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[config["model_type"]])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    finish_with(writer, _tensors(config, *TYPES[quantization]))


def _tensors(config: Mapping[str, Any], matrix: Type, output: Type) -> Tensors:
    hidden = config["hidden_size"]
    head = config["head_dim"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    yield "token_embd", (config["vocab_size"], hidden), matrix
    yield "output_norm", (hidden,), Type.F32
    yield "output", (config["vocab_size"], hidden), output

    floats: dict[str, Shape] = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    matrices: dict[str, Shape] = {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
    matrices |= {"attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    if experts := config.get("num_experts"):
        width = config["moe_intermediate_size"]
        floats |= {"attn_q_norm": (head,), "attn_k_norm": (head,), "ffn_gate_inp": (experts, hidden)}
        matrices |= {"ffn_gate_exps": (experts, width, hidden), "ffn_up_exps": (experts, width, hidden)}
        matrices["ffn_down_exps"] = (experts, hidden, width)
    else:
        width = config["intermediate_size"]
        matrices |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    for layer in range(config["num_hidden_layers"]):
        yield from layer_tensors(layer, floats, matrices, matrix)


def speeds(path: Path, *flags: object) -> list[float]:
    """Runs llama-bench with everything on the GPU, and returns each test's median in tokens per second."""
    program = shutil.which("llama-bench") or sys.exit("put a llama-bench that is built with -DGGML_CUDA=ON on PATH")
    command = [program, "-m", path, "-ngl", 99, "-fa", 1, "-o", "json", *flags]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"llama-bench failed:\n{result.stderr[-2000:]}")
    tests = json.loads(result.stdout)
    if any("CUDA" not in test["backends"] for test in tests):
        sys.exit(f"{program} did not use the GPU; build it with -DGGML_CUDA=ON")
    return [float(np.median(test["samples_ts"])) for test in tests]
