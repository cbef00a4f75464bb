"""Saves the tiny random checkpoints. Their weights convert to the same bits whatever numpy's SIMD does."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "
# Two special tokens, then the 256 bytes.
_TOKENS = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]

# On this grid, the sums with which q4 searches its scales are exact in float32, so their order cannot matter. It is
# still finer than float16 for the larger weights, which f16 therefore has to round.
_GRID = 2.0**-13
# An exponential this close to a float32, in units of the last place, is rounded alike by every sound implementation.
_EXP_ULPS = 0.1

# No size is a multiple of a vector, a panel or a quantisation group. q4 has 4, 5 and 6 bits from six layers on.
_SIZES = {
    "vocab_size": 267,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "hidden_size": 36,
    "intermediate_size": 35,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
}
_LLAMA = {**_SIZES, "num_hidden_layers": 7, "attention_bias": True, "mlp_bias": True}
_QWEN2_MOE = {
    **_SIZES,
    "num_hidden_layers": 6,
    "mlp_only_layers": [1, 2],
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 13,
    "shared_expert_intermediate_size": 21,
    "use_sliding_window": True,
    "sliding_window": 70,
    "max_window_layers": 2,
}
_QWEN3_5_TEXT = {
    **_SIZES,
    "num_hidden_layers": 6,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"] * 2,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 9,
    "linear_value_head_dim": 11,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.6,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
_GRANITEMOEHYBRID = {
    **_SIZES,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "intermediate_size": 13,
    "shared_intermediate_size": 21,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 9,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.6,
}
_RANDOM_MODELS = {
    "llama": (_LLAMA, torch.float32),
    "qwen2_moe": (_QWEN2_MOE, torch.bfloat16),
    "qwen3_5_text": (_QWEN3_5_TEXT, torch.bfloat16),
    "granitemoehybrid": (_GRANITEMOEHYBRID, torch.float16),
}

# It is deep, so that a pass of its heads costs a small part of a step and any planner finds that drafting pays.
_PREDICTABLE = {
    **_SIZES,
    "num_hidden_layers": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
}
_PRINTABLE = torch.arange(2, 96)  # the tokens from "!" to "~"
_SUCCESSOR_WEIGHTS = (0.5, 0.42)  # close enough for the context to decide between a token's two successors
_LAYER_SCALE = 0.1  # of each block's output, so that the last token stays the larger part of the hidden state
_DEEPENED_LAYERS = 64  # with 16, a pass of the draft model costs 0.4 of a step, which is too near to not paying


def make_checkpoints(release):
    for model_type, (config, dtype) in _RANDOM_MODELS.items():
        save(random_model(model_type, config, dtype), release / "checkpoints" / model_type)


@torch.no_grad()
def make_predictable(release):
    """Saves a llama that drafters can learn in seconds, and its first layer alone as a draft model.

    Each printable character has two likely successors, so answers seldom repeat themselves and lookup gains little.
    """
    model = random_model("llama", _PREDICTABLE, torch.bfloat16)
    embedding = model.model.embed_tokens.weight
    embedding.copy_(torch.nn.functional.rms_norm(embedding, embedding.shape[-1:]))
    model.model.norm.weight.fill_(1)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(_LAYER_SCALE)
        layer.mlp.down_proj.weight.mul_(_LAYER_SCALE)
    generator = torch.Generator().manual_seed(0)
    model.lm_head.weight.zero_()
    for weight in _SUCCESSOR_WEIGHTS:
        cycle = _PRINTABLE[torch.randperm(len(_PRINTABLE), generator=generator)]
        model.lm_head.weight[cycle] += weight * embedding[cycle.roll(1)]
    save(model, release / "checkpoints" / "predictable")

    del model.model.layers[1:]
    model.config.num_hidden_layers = 1
    save(model, release / "checkpoints" / "predictable_draft")


@torch.no_grad()
def save_deepened(release, folder):
    """Saves the predictable model with more layers, which take time but add nothing to the hidden state."""
    shallow = AutoModelForCausalLM.from_pretrained(release / "checkpoints" / "predictable")
    model = random_model("llama", {**_PREDICTABLE, "num_hidden_layers": _DEEPENED_LAYERS}, torch.bfloat16)
    for parameter in model.parameters():
        parameter.zero_()
    model.load_state_dict(shallow.state_dict(), strict=False)
    save(model, folder)


@torch.no_grad()
def random_model(model_type, config, dtype):
    """Returns a model whose weights are large enough that every term moves the logits."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config), dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            values = _log_decays(len(parameter))
        elif parameter.ndim > 1:
            values = noise * 1.5 / parameter.shape[-1] ** 0.5
        else:
            is_scale = "bias" not in name and bool(parameter.any())
            values = noise * 0.2 + is_scale
        parameter.copy_(torch.round(values / _GRID) * _GRID)
    return model.eval()


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )
    wrapped.save_pretrained(folder)


def _log_decays(count):
    """Returns values for A_log, from decays that outlast a prefill chunk to quick ones.

    Conversion takes their exponentials in float32, and numpy's SIMD code for that is up to 2.5 units off. These are
    values for which it is right, and which bfloat16 holds exactly.
    """
    candidates = np.arange(-6, 0.5, 1 / 32)
    exact = np.exp(candidates)
    computed = np.exp(candidates.astype(np.float32))
    safe = candidates[np.abs(computed - exact) < _EXP_ULPS * np.spacing(computed)]
    spread = np.linspace(0, len(safe) - 1, count).round().astype(int)
    return torch.tensor(safe[spread])
