"""llama.cpp's CUDA build as the peer, on GGUF files of random weights."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# By our name: the type of the matrices, and that of the output layer, as llama-quantize chooses them.
TYPES = {"f16": (Type.F16, Type.F16), "q8": (Type.Q8_0, Type.Q8_0), "q4": (Type.Q4_0, Type.Q6_K)}

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe"}
_DEVIATION = 0.02
_POOL_BLOCKS = 2**16
_Q6_K_SCALE = 1e-5  # which gives random 6-bit values with random 8-bit scales about that deviation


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
    made: dict[tuple[tuple[int, ...], Type], np.ndarray] = {}
    for name, shape, kind in _tensors(config, *TYPES[quantization]):
        if (shape, kind) not in made:
            made[shape, kind] = _random_bytes(shape, kind)
        writer.add_tensor(f"{name}.weight", made[shape, kind], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(config: Mapping[str, Any], matrix: Type, output: Type) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    hidden = config["hidden_size"]
    head = config["head_dim"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    yield "token_embd", (config["vocab_size"], hidden), matrix
    yield "output_norm", (hidden,), Type.F32
    yield "output", (config["vocab_size"], hidden), output

    floats: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    matrices: dict[str, tuple[int, ...]] = {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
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
        yield from ((f"blk.{layer}.{name}", shape, Type.F32) for name, shape in floats.items())
        yield from ((f"blk.{layer}.{name}", shape, matrix) for name, shape in matrices.items())


def _random_bytes(shape: tuple[int, ...], kind: Type) -> np.ndarray:
    """Returns a tensor as GGUF stores it. A norm's weights are ones, and a matrix repeats a pool of random blocks."""
    rng = np.random.default_rng(0)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if len(shape) == 1:
        pool = np.ones(1, np.float32)
    elif kind == Type.Q6_K:  # which the gguf package cannot make; its block ends with a float16 scale
        pool = rng.integers(0, 256, (_POOL_BLOCKS, block_bytes), np.uint8)
        pool.view(np.float16)[:, -1] = _Q6_K_SCALE
    else:
        pool = gguf.quants.quantize(rng.standard_normal((_POOL_BLOCKS, 32), np.float32) * _DEVIATION, kind)
    return np.resize(pool.view(np.uint8), (*shape[:-1], shape[-1] // block_values * block_bytes))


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
