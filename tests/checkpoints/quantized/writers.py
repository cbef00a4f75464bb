"""Writes quantised checkpoints. Each writer takes a matrix, and gives its tensors and the weights they stand for.

compressed-tensors writes and reads its own. The others pack Python integers one field at a time.
"""

import json
from dataclasses import dataclass

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support import tiny

MODULE = "model.layers.0.mlp.down_proj"
WEIGHT = f"{MODULE}.weight"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def matrix(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.05


def save(folder, tensors, settings, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings, **config}))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def save_matrix(folder, writer, weights, module=MODULE, **config):
    parts, expected = writer(weights)
    save(folder, {f"{module}.{part}": tensor for part, tensor in parts.items()}, writer.settings, **config)
    return expected.numpy()


def quantize_model(model, folder, writer, wanted=lambda name: name.endswith("_proj.weight")):
    """Saves a model with those matrices quantised. Returns the model with the weights that they stand for."""
    tiny.save(model, folder)
    config = json.loads((folder / "config.json").read_text())
    plain = load_file(folder / "model.safetensors")
    packed = {name: tensor.clone() for name, tensor in plain.items() if not wanted(name)}
    for name in filter(wanted, plain):
        is_conv1d = config["model_type"] == "gpt2"
        parts, expected = writer(plain[name].T if is_conv1d else plain[name])
        plain[name] = (expected.T if is_conv1d else expected).contiguous()
        packed |= {f"{name.removesuffix('.weight')}.{part}": tensor for part, tensor in parts.items()}
    save_file(plain, folder / "model.safetensors")
    reference = type(model).from_pretrained(folder, disable_mmap=True).eval()
    (folder / "model.safetensors").unlink()
    save(folder, packed, writer.settings, **config)
    return reference


def pack(fields, bits):
    """Packs each row into int32 words, the first field lowest."""
    words = -(-fields.shape[1] * bits // 32)
    numbers = [sum(field << (bits * index) for index, field in enumerate(row)) for row in fields.tolist()]
    return torch.from_numpy(np.array([np.frombuffer(each.to_bytes(4 * words, "little"), "<i4") for each in numbers]))


def round_to_groups(weights, bits, groups, symmetric):
    """Returns codes, zero points, float16 scales, and the weights that they give."""
    highest = 2**bits - 1
    members = [weights[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([each.amin(1).clamp(max=0) for each in members], 1)
    high = torch.stack([each.amax(1).clamp(min=0) for each in members], 1)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / highest).half()
    zeros = torch.full_like(low, (highest + 1) / 2) if symmetric else (-low / scales).round().clamp(0, highest)
    codes = ((weights / scales[:, groups]).round() + zeros[:, groups]).clamp(0, highest)
    return codes.long(), zeros.long(), scales, (codes - zeros[:, groups]) * scales[:, groups]


@dataclass
class Awq:
    version: str = "gemm"
    group_size: int = 32

    @property
    def settings(self):
        return {"quant_method": "awq", "bits": 4, "zero_point": True, **vars(self)}

    def __call__(self, weights):
        groups = torch.arange(weights.shape[1]) // self.group_size
        codes, zeros, scales, expected = round_to_groups(weights, 4, groups, symmetric=False)
        if self.version == "gemv":
            spare = (0, -scales.shape[1] % 32)
            zeros, scales = (torch.nn.functional.pad(each, spare) for each in (zeros, scales))
            return {"qweight": pack(codes, 4), "qzeros": pack(zeros, 4), "scales": scales}, expected
        order = torch.arange(len(weights)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        return {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}, expected


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    @property
    def settings(self):
        return {"quant_method": "gptq", **vars(self)}

    def __call__(self, weights):
        inputs = weights.shape[1]
        groups = torch.arange(inputs) // (inputs if self.group_size == -1 else self.group_size)
        if self.desc_act:
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        codes, zeros, scales, expected = round_to_groups(weights, self.bits, groups, self.sym)
        stored = (zeros - int(self.checkpoint_format == "gptq")) % 2**self.bits
        parts = {"qweight": pack(codes, self.bits).T, "qzeros": pack(stored.T, self.bits), "scales": scales.T}
        return parts | {"g_idx": groups.int()}, expected


class Compressed:
    def __init__(self, format, **weights):
        self.format = format
        self.scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))

    def __repr__(self):
        weights = self.scheme.weights
        return f"{self.format}-{weights.num_bits}-{weights.strategy}-{weights.group_size}-{weights.symmetric}"

    @property
    def settings(self):
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": self.scheme.model_dump(mode="json")},
            "ignore": ["lm_head"],
        }

    def __call__(self, weights):
        args = self.scheme.weights
        state = {"weight": weights}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weights.min(), weights.max())
        low, high = self._ranges(weights)
        scale, zero = calculate_qparams(low, high, args, global_scale=state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(self.format)
        parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, self.scheme)
        return parts, compressor.decompress(parts, self.scheme)["weight"].float()

    def _ranges(self, weights):
        args = self.scheme.weights
        if args.strategy == "tensor":
            return weights.min(), weights.max()
        rows, columns = args.block_structure or (1, args.group_size or weights.shape[-1])
        blocks = weights.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
        return blocks.amin((-3, -1)), blocks.amax((-3, -1))


@dataclass
class Fp8:
    block: tuple = (32, 64)

    @property
    def settings(self):
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(self.block)}

    def __call__(self, weights):
        largest = torch.nn.functional.max_pool2d(weights.abs()[None], self.block, ceil_mode=True)[0]
        scales = largest / 448
        each = scales.repeat_interleave(self.block[0], -2).repeat_interleave(self.block[1], -1)
        each = each[..., : weights.shape[-2], : weights.shape[-1]]
        codes = (weights / each).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


@dataclass(frozen=True)
class StaticFp8:
    """As in Ministral 3: a matrix has one scale without axes, and another for its input."""

    @property
    def settings(self):
        return {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}

    def __call__(self, weights):
        scale = (weights.abs().max() / 440).bfloat16()
        codes = (weights / scale.float()).to(torch.float8_e4m3fn)
        parts = {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.tensor(0.1).bfloat16()}
        return parts, codes.float() * scale.float()
