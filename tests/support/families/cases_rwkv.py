"""RWKV, which transformers lacks. Its cases save the `rwkv` package's weights as each publisher's converter does."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.families.case import TOKENS, Case
from tests.support.families.rwkv_reference import PACKAGE_EPSILONS, Reference, random_weights

HIDDEN = 42
HEADS = 2
WIDTH = 53
LAYERS = 3
_FLA_NAMES = {
    "^emb.": "model.embeddings.",
    "^ln_out.": "model.norm.",
    "^head.": "lm_head.",
    "^blocks.": "model.layers.",
    "ln0": "pre_norm",
    "ln1": "attn_norm",
    "ln2": "ffn_norm",
    "att.ln_x": "att.g_norm",
    "att.output": "att.o_proj",
    r"att\.": "attn.",
}


def _renamed(weights, names):
    for old, new in names.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items()}
    return weights


def as_rwkvs_own(weights):
    names = {"^emb.": "embeddings.", "ln0": "pre_ln", r"att\.": "attention.", "ffn": "feed_forward"}
    return _renamed(weights, names | {"^(?!head)": "rwkv."})


def as_fla7(weights):
    weights = {name: value for name, value in weights.items() if not re.match(r"blocks\.0\.att\.v\d", name)}
    for name, value in weights.items():
        if re.search(r"[wavg][12]$", name):
            weights[name] = value.T
        elif re.search(r"([wav]0|k_[ka]|ffn.x_k)$", name):
            weights[name] = value.flatten()
    names = {"att.receptance": "att.r_proj", "att.key": "att.k_proj", "att.value": "att.v_proj"}
    names |= {"0$": "_lora.lora.2.bias", "1$": "_lora.lora.0.weight", "2$": "_lora.lora.2.weight"}
    return _renamed(weights, names | _FLA_NAMES)


def _halved_keys(values):
    """Views a tensor whose first axis is the keys' as [heads, the kept half and the other, ...]."""
    return values.unflatten(0, (HEADS, 2, -1))


def as_fla6(weights):
    """It keeps half of each head's keys, as `expand_k` does by default."""
    order = [3, 0, 1, 2, 4]  # r, w, k, v and g, among the package's w, k, v, r and g
    for layer in range(LAYERS):
        prefix = f"blocks.{layer}."
        own = {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}
        by_key = {
            "att.r_proj.linear.weight": own.pop("att.receptance.weight"),
            "att.k_proj.linear.weight": own.pop("att.key.weight"),
            "att.w_proj.linear.lora.2.weight": own.pop("att.time_decay_w2").T,
            "att.w_proj.linear.lora.2.bias": own.pop("att.time_decay").flatten(),
            "att.bonus": own.pop("att.time_faaaa").flatten(),
        }
        made = {name: _halved_keys(value)[:, 0].flatten(0, 1) for name, value in by_key.items()}
        made["att.bonus"] = made["att.bonus"].view(HEADS, -1)
        made |= {
            "att.x_proj.0.mu": own.pop("att.time_maa_x").flatten(),
            "att.x_proj.0.linear.weight": own.pop("att.time_maa_w1").T.unflatten(0, (5, -1))[order].flatten(0, 1),
            "att.x_proj.2.weight": own.pop("att.time_maa_w2")[order].flatten(0, 1).T,
            "att.x_bias": torch.stack([own.pop(f"att.time_maa_{mix}").flatten() for mix in "rwkvg"]),
            "att.w_proj.linear.lora.0.weight": own.pop("att.time_decay_w1").T,
            "att.v_proj.linear.weight": own.pop("att.value.weight"),
            "att.g_proj.linear.weight": own.pop("att.gate.weight"),
        }
        for name in ("key", "receptance"):
            made[f"ffn.{name}.linear.weight"] = own.pop(f"ffn.{name}.weight")
            made[f"ffn.{name}.mu"] = own.pop(f"ffn.time_maa_{name[0]}").flatten()
        weights |= {prefix + name: value for name, value in (own | made).items()}
    return _renamed(weights, _FLA_NAMES)


def _without_half_the_keys(model):
    """The package's keys are as wide as its values, so the others are zeros."""
    for name, parameter in zip(model.weights, model.parameters(), strict=True):
        if name.endswith("att.key.weight"):
            _halved_keys(parameter)[:, 1] = 0


@dataclass(frozen=True, eq=False)
class RwkvCase(Case):
    auto_class: None = None
    layout: Callable = as_fla7
    ranks: tuple[int, ...] = ()
    epsilons: tuple[float, float] = PACKAGE_EPSILONS  # that the config comes to

    def make(self):
        version = int(self.model_type[-1])
        hidden = self.config["hidden_size"]
        sizes = (self.config["vocab_size"], hidden, self.config["intermediate_size"], LAYERS, HEADS, self.ranks)
        model = Reference(version, random_weights(version, *sizes), self.epsilons)
        with torch.no_grad():
            self.adjust(model)
        return model

    def saved_config(self):
        return {"model_type": self.model_type, **self.config}

    def save(self, model, folder):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: value.contiguous() for name, value in self.layout(model.weights).items()}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.saved_config()))
        self.rewrite(tiny.save_tokenizer(folder))
        return folder


def as_in_llama_cpp(case):
    """Sets the epsilons so that the heads' norm has the one that llama.cpp fixes."""
    head_epsilon = PACKAGE_EPSILONS[1]
    epsilon = head_epsilon / case.config["hidden_size"] * HEADS
    key = "layer_norm_epsilon" if case.model_type == "rwkv6" else "norm_eps"
    return replace(case, config=case.config | {key: epsilon, "head_size_divisor": 8}, epsilons=(epsilon, head_epsilon))


_SIZES = {**TOKENS, "hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS}
_FLA = {**_SIZES, "norm_eps": 0.01, "hidden_act": "sqrelu", "attn": None, "max_position_embeddings": 2048}
RWKV6 = RwkvCase(
    "rwkv6",
    {
        **_SIZES,
        "architectures": ["Rwkv6ForCausalLM"],
        "attention_hidden_size": HIDDEN,
        "head_size": HIDDEN // HEADS,
        "head_size_divisor": 100,
        "num_attention_heads": 64,  # as published, whatever the heads are
        "layer_norm_epsilon": 0.01,
        "rescale_every": 2,
    },
    layout=as_rwkvs_own,
    ranks=(32, 64),
    epsilons=(0.01, 0.1),
    refused={"head_size": {"head_size": 20}, "attention_hidden_size": {"attention_hidden_size": 84}},
)
FLA6 = RwkvCase(
    "rwkv6",
    {**_FLA, "hidden_size": 44, "num_heads": HEADS, "expand_k": 0.5, "proj_low_rank_dim": 5, "gate_low_rank_dim": 7},
    variant="fla",
    adjust=_without_half_the_keys,
    layout=as_fla6,
    ranks=(5, 7),
    epsilons=(0.01, 0.01),
)
RWKV7 = RwkvCase(
    "rwkv7",
    {
        **_FLA,
        "architectures": ["RWKV7ForCausalLM"],
        "head_dim": HIDDEN // HEADS,
        "num_heads": None,
        "value_dim": [HIDDEN] * LAYERS,
        "decay_low_rank_dim": 5,
        "a_low_rank_dim": 7,
        "v_low_rank_dim": 3,
        "gate_low_rank_dim": 35,
    },
    ranks=(5, 7, 3, 35),
    epsilons=(0.01, 0.21),
    refused={
        "head_dim": {"head_dim": 20},
        "value_dim": {"value_dim": 84},
        "attn": {"attn": {"layers": [1], "num_heads": 2}},
        "hidden_act": {"hidden_act": "swish"},
        "norm_first": {"norm_first": False},
        "norm_bias": {"norm_bias": False},
    },
)
CASES = [RWKV6, RWKV7]
