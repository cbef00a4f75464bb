"""The models that the tests of GPUs run, and their bundles.

A machine without TVM takes its libraries from GORGON_TEST_LIBRARIES, which is filled by
`python -m tests.support.cuda.models DIR`.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.formats.backends import Target
from gorgon.formats.manifest import Manifest
from gorgon.formats.recipes import EXPERT
from gorgon.formats.weights import INTEGER_FORMATS, WEIGHT_FORMATS
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from tests.support import tiny
from tests.support.drafters import blocks, layouts
from tests.support.drafters.assistant import CENTROID_HEAD, TARGET
from tests.support.families.case import TOKENS, Case, all_cases
from tests.support.packed_weights import decode_weights

FAMILIES = {case.name: case for case in all_cases()}
LLAMA = Case("llama", {**tiny.CONFIG, "num_hidden_layers": 4})


@dataclass(frozen=True)
class Model:
    case: Case
    quantization: str = "f16"
    drafter: Callable | None = None  # a writer of tests.support.drafters.layouts
    capability: tuple[int, int] = (9, 0)  # of the emulated GPU
    dtype: torch.dtype = torch.float32
    formats: dict | None = None  # that the checkpoint asks for, as a quantised one does, by the ends of modules' names


class Usual(Case):
    """With the weights that training starts from."""

    def make(self):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(self.model_type, **self.config), dtype=torch.float32
        )
        return model.eval()


def _huge_activations(model):
    """The MLPs' inner values, and the residual stream, go far past float16's largest number."""
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.mul_(3e4)
        layer.mlp.gate_proj.weight.mul_(30)


def _small_queries(model):
    """Gemma 4's scores have no scale but that of these norms."""
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.mul_(0.1)


def _wide(model_type, **config):
    return Usual(model_type, {**TOKENS, "vocab_size": 8192, "max_position_embeddings": 8192, **config})


SMALL = {
    "dense": Model(LLAMA, drafter=partial(layouts.eagle3, own=("lm_head",))),
    # Long enough in its inputs for blocks to divide them, and deep enough to have 4, 5 and 6 bits.
    "q4": Model(
        Case("llama", {**LLAMA.config, "intermediate_size": 530, "num_hidden_layers": 3}),
        "q4",
        partial(layouts.target_copy, noise=0.05),
        (8, 6),
    ),
    "block": Model(LLAMA, drafter=blocks.dflash2),
    "assistant": Model(TARGET, drafter=lambda _, folder: CENTROID_HEAD.save(CENTROID_HEAD.make(), folder)),
    "moe": Model(FAMILIES["qwen2_moe"], "q8"),
    # V is cut off from Q and K, whose input is packed in another form, and the experts' matrices differ.
    "mixed": Model(
        FAMILIES["qwen2_moe"],
        "auto",
        formats={
            ("q_proj", "k_proj"): "iq4",
            ("v_proj", "embed_tokens"): "q5_offset",
            ("gate_proj", "up_proj"): "q4_offset",
            ("down_proj", "lm_head"): "q6_halves",
            ("o_proj",): "mxfp4",
        },
    ),
    "hybrid": Model(FAMILIES["granitemoehybrid"], capability=(12, 0)),
    "delta": Model(FAMILIES["qwen3_5_text"]),
    "mamba": Model(FAMILIES["mamba"]),
    "mamba2": Model(FAMILIES["mamba2"]),
    "rwkv6": Model(FAMILIES["rwkv6"]),
    "rwkv7": Model(FAMILIES["rwkv7"]),
    "window": Model(FAMILIES["gemma2"]),
    "images": Model(FAMILIES["gemma3"]),
    "bf16": Model(
        Case("llama", {**LLAMA.config, "num_hidden_layers": 2}, adjust=_huge_activations), dtype=torch.bfloat16
    ),
}
EVERY_FAMILY = {f"family-{name}": Model(case) for name, case in FAMILIES.items()}
_ATTENTION = {"num_attention_heads": 32, "num_key_value_heads": 8}
# Layers of real models: Llama 3.1 8B and 3.2 1B, Gemma 2 2B, Gemma 4 E2B, Granite 3.1 1B and Granite 4 H Micro.
WIDE = {
    "wide-dense": Model(_wide("llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=2, **_ATTENTION)),
    "wide-q4": Model(
        _wide(
            "llama",
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=1,
            weights_rounded_to_4_bits=True,
            **_ATTENTION,
        ),
        "q4",
    ),
    "wide-heads": Model(_wide("gemma2", num_hidden_layers=2, sliding_window=512), "q8"),
    "wide-gemma4": Model(
        Case(
            "gemma4_text",
            {
                **_wide("gemma4_text", hidden_size=1536, intermediate_size=6144, num_key_value_heads=1).config,
                "num_hidden_layers": 3,
                "layer_types": ["sliding_attention", "full_attention", "full_attention"],
                "num_kv_shared_layers": 1,
                "vocab_size_per_layer_input": 8192,
            },
            adjust=_small_queries,
        )
    ),
    "wide-moe": Model(
        _wide(
            "granitemoe",
            hidden_size=1024,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=16,
            num_key_value_heads=8,
            num_local_experts=32,
            num_experts_per_tok=8,
            embedding_multiplier=12,
            residual_multiplier=0.22,
            attention_multiplier=0.015625,
        )
    ),
    "wide-hybrid": Model(
        _wide(
            "granitemoehybrid",
            hidden_size=2048,
            shared_intermediate_size=8192,
            num_local_experts=0,
            num_hidden_layers=3,
            layer_types=["mamba", "attention", "mamba"],
            mamba_n_heads=64,
            mamba_d_head=64,
            mamba_d_state=128,
            mamba_chunk_size=32,
            **_ATTENTION,
        )
    ),
}
MODELS = {**SMALL, **EVERY_FAMILY, **WIDE}
# CI emulates their rules in the operator suite, and a whole recurrent model in "hybrid". It has the operators
# of block drafters there too.
EMULATED_IN_SLOW_TESTS = {"block", "assistant", "images", "mixed", "delta", "mamba", "mamba2", "rwkv6", "rwkv7"}


@dataclass(frozen=True)
class Made:
    bundle: Path
    checkpoint: Path
    reference: torch.nn.Module  # with the weights that the bundle holds
    drafter: layouts.Saved | blocks.Block | None


def make(name, folder, architectures):
    model, libraries = MODELS[name], os.environ.get("GORGON_TEST_LIBRARIES")
    reference, drafter = _save(model, folder)
    bundle, draft = folder / "bundle", str(folder / "draft") if drafter else None
    if libraries:
        # The configs come too, since another release of transformers may write them otherwise.
        shutil.copytree(Path(libraries, name), folder, dirs_exist_ok=True)
    else:
        _compile(model, folder, architectures)
    complete_bundle(str(folder / "target"), bundle, draft)
    if model.quantization != "f16":
        reference = _rounded(folder, Manifest.read(bundle))
    return Made(bundle, folder / "target", reference, drafter)


def _save(model, folder):
    reference = model.case.make()
    for dtype in (model.dtype, torch.float32):
        for parameter in reference.parameters():  # the rotary frequencies stay as they are
            parameter.data = parameter.data.to(dtype)
        if not (folder / "target").exists():
            model.case.save(reference, folder / "target")
    return reference, model.drafter and model.drafter(reference, folder / "draft")


def _asking_for_formats(model, folder):
    if not model.formats:
        return nullcontext()
    formats = {
        name: format
        for name in load_file(folder / "target" / "model.safetensors")
        for modules, format in model.formats.items()
        if name.removesuffix(".weight").endswith(modules)
    }
    return mock.patch.multiple(Checkpoint, stored_as="mixed", formats=formats)


def _compile(model, folder, architectures):
    draft = folder / "draft" if model.drafter else None
    target = Target("cuda", architectures)
    with _asking_for_formats(model, folder):
        build = ModelBuild.make(folder / "target", model.quantization, draft=draft, target=target)
    write_bundle(build, folder / "bundle", library_only=True)


def _rounded(folder, manifest):
    rounded = shutil.copytree(folder / "target", folder / "rounded")
    tensors = load_file(rounded / "model.safetensors")
    for recipe in (each for each in manifest.recipes if each.file == "target" and each.format in INTEGER_FORMATS):
        names = {
            name.replace(EXPERT, str(expert))
            for source in recipe.sources
            for name in source.names
            for expert in range(recipe.experts or 1)
        }
        assert names & set(tensors)
        for name in names & set(tensors):
            rows, columns = tensors[name].shape
            values = decode_weights(WEIGHT_FORMATS[recipe.format].encode(tensors[name].numpy()), recipe.format)
            tensors[name] = torch.tensor(values[:rows, :columns], dtype=torch.float32).contiguous()
    save_file(tensors, rounded / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(rounded, attn_implementation="eager", dtype=torch.float32)
    if hasattr(model.config, "num_experts"):
        model.set_experts_implementation("eager")
    return model.eval()


def write_libraries(output, architectures, names=MODELS):
    for name in names:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            _save(MODELS[name], folder)
            _compile(MODELS[name], folder, architectures)
            shutil.copytree(folder, output / name, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)


if __name__ == "__main__":
    write_libraries(Path(sys.argv[1]), tuple(sys.argv[2:]) or ("sm_90", "sm_80"))
