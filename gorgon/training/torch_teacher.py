"""A teacher that runs the model through transformers, for GPUs.

A transformers step takes about as long for thousands of sequences as for one, but its caches copy all keys and values
on every step. So this brings its own loop, cache and attention function, and decodes as many rows as memory holds.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.torch_model import load_in_transformers
from gorgon.formats.backends import CPU

# Families whose layers are all plain causal attention, unless the config asks for a sliding window.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoe")
PREFILL_TOKENS = 32768  # at a time, which bounds the activations' memory
# All but cuDNN's, which plans anew for every shape, where no two steps here have the same.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MAX_ROWS = 4096  # the sequences that are decoded at once
CHECK_EVERY = 16  # steps between two looks for finished sequences
COMPACT_BELOW = 0.8  # the share of unfinished sequences under which the cache is copied without the others


class TeacherCache:
    """Keys and values of right-padded prompts. All rows then write their next token to the same slot."""

    def __init__(self, rows: int, slots: int) -> None:
        self.size = (rows, slots)
        self.layers: dict[int, Tensor] = {}  # [2, rows, kv heads, slots, D]
        self.prefilling = slice(0)
        self.slot = 0
        self.mask: Tensor | None = None

    def prefill(self, layer: int, key: Tensor, value: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = key.new_zeros(2, self.size[0], key.shape[1], self.size[1], key.shape[3])
        self.layers[layer][:, self.prefilling, :, : key.shape[2]] = torch.stack([key, value])

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        assert self.mask is not None
        keys, values = self.layers[layer][:, :, :, : self.mask.shape[-1]]
        keys[:, :, self.slot] = key[:, :, 0]
        values[:, :, self.slot] = value[:, :, 0]
        # Heads that share keys pose as positions of one head, so the cache is read once.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        mixed = functional.scaled_dot_product_attention(grouped, keys, values, self.mask, scale=scale)
        return mixed.reshape(len(query), 1, query.shape[1], -1)

    def keep(self, rows: Tensor) -> None:
        for layer in self.layers:
            self.layers[layer] = self.layers[layer][:, rows]


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, None]:
    cache = kwargs.get("gorgon_cache")
    scale = kwargs.get("scaling")
    if cache and cache.mask is not None:
        return cache.decode(module.layer_idx, query, key, value, scale), None
    if cache:
        cache.prefill(module.layer_idx, key, value)
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2), None


class TorchTeacher:
    def __init__(
        self,
        checkpoint: Checkpoint,
        stop_ids: Collection[int],
        logit_scale: float,
        device: str,
        dtype: torch.dtype,
        memory: int,
    ) -> None:
        AttentionInterface.register("gorgon", _attention)
        # The choice holds until `close`, so it covers the heads' attention too.
        self._attention_choice = ExitStack()
        self._attention_choice.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
        self.model = load_in_transformers(checkpoint, dtype, attn_implementation="gorgon")
        self.model.to(device).eval().requires_grad_(False)
        for module in self.model.modules():
            if type(module).__name__.endswith("RMSNorm"):  # One kernel where transformers runs eight.
                weight = module.weight
                eps = module.variance_epsilon
                module.forward = partial(functional.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
        self.device = device
        self.dtype = dtype
        self.logit_scale = logit_scale
        self.stop_ids = torch.tensor(sorted(stop_ids), dtype=torch.long, device=device)
        per_token = sum(2 * layer.self_attn.k_proj.out_features for layer in self.model.model.layers) * dtype.itemsize
        self.cache_tokens = memory // per_token

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
        return config.get("model_type") in FAMILIES and not windowed

    def _hidden(self, tokens: Tensor, **kwargs: Any) -> Tensor:
        return self.model.model(input_ids=tokens, use_cache=False, **kwargs).last_hidden_state

    def features(self, tokens: Tensor, lengths: Sequence[int], layers: Sequence[int]) -> Tensor:
        taps: dict[int, Tensor] = {}
        hooks = [
            self.model.model.layers[i].register_forward_pre_hook(lambda _, inputs, i=i: taps.update({i: inputs[0]}))
            for i in layers
        ]
        try:
            return torch.stack([self._hidden(tokens), *(taps[i] for i in layers)], 2)
        finally:
            for hook in hooks:
                hook.remove()

    def generate(
        self, prompts: Sequence[list[int]], temperatures: Sequence[float], max_tokens: int, seed: int
    ) -> list[list[int]]:
        noise = torch.Generator(self.device).manual_seed(seed)
        waiting = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
        answers: dict[int, list[int]] = {}
        while waiting:
            count = min(max(self.cache_tokens // (len(prompts[waiting[0]]) + max_tokens), 1), MAX_ROWS)
            chosen = waiting[:count]
            waiting = waiting[count:]
            temperature = torch.tensor([temperatures[index] for index in chosen], device=self.device)
            decoded = self._decode([prompts[i] for i in chosen], temperature, max_tokens, noise)
            answers.update(zip(chosen, decoded, strict=True))
        if self.device != CPU:
            torch.get_device_module(self.device).empty_cache()
        return [answers[i] for i in range(len(prompts))]

    def _prefill(self, prompts: list[list[int]], cache: TeacherCache) -> Tensor:
        """Returns the state at each prompt's last token. The prompts come longest first."""
        states = []
        start = 0
        while start < len(prompts):
            width = len(prompts[start])
            cache.prefilling = slice(start, start + max(PREFILL_TOKENS // width, 1))
            part = prompts[cache.prefilling]
            tokens = torch.tensor([p + [0] * (width - len(p)) for p in part], device=self.device)
            states.append(self._hidden(tokens, gorgon_cache=cache)[range(len(part)), [len(p) - 1 for p in part]])
            start += len(part)
        return torch.cat(states)

    def _decode(self, prompts: list[list[int]], temperature: Tensor, max_tokens: int, noise: Any) -> list[list[int]]:
        width = len(prompts[0])
        cache = TeacherCache(len(prompts), _round_up(width + max_tokens))
        hidden = self._prefill(prompts, cache)
        lengths = torch.tensor([len(p) for p in prompts], device=self.device)
        slots = torch.arange(cache.size[1], device=self.device)
        mask = torch.where(slots < lengths[:, None], 0, -torch.inf).to(self.dtype)
        rows = torch.arange(len(prompts), device=self.device)
        alive = torch.ones_like(rows, dtype=torch.bool)
        answers = torch.full((len(prompts), max_tokens), -1, device=self.device)
        for step in range(max_tokens):
            logits = self.model.lm_head(hidden).float()
            # The Gumbel-max trick: the log of an exponential variate is Gumbel noise, negated.
            gumbel = torch.empty_like(logits).exponential_(generator=noise).clamp_(min=1e-20).log_()
            tokens = logits.addcmul_(gumbel, temperature[:, None], value=-1 / self.logit_scale).argmax(-1)
            answers[rows, step] = torch.where(alive, tokens, -1)
            alive &= (tokens[:, None] != self.stop_ids).all(-1)
            # Looking at `alive` waits for the GPU, so it is done rarely.
            if step % CHECK_EVERY == CHECK_EVERY - 1 and len(kept := alive.nonzero()[:, 0]) < COMPACT_BELOW * len(rows):
                cache.keep(kept)
                rows, alive, tokens, temperature, lengths, mask = (
                    x[kept] for x in (rows, alive, tokens, temperature, lengths, mask)
                )
            if not len(rows) or step == max_tokens - 1:
                break
            cache.slot = width + step
            mask[:, cache.slot] = 0
            cache.mask = mask[:, None, None, : _round_up(cache.slot + 1)]
            hidden = self._hidden(tokens[:, None], position_ids=lengths[:, None] + step, gorgon_cache=cache)[:, 0]
        return [row[row >= 0].tolist() for row in answers.cpu().numpy()]

    def close(self) -> None:
        self._attention_choice.close()
        del self.model


def _round_up(slots: int) -> int:
    return -(-slots // 16) * 16
