"""The three kinds of drafter as torch modules, with the parameter names of their files.

Each maps a batch to one [B, A, H] tensor per depth, which the base model's output layer turns into logits. Row r of
depth d starts from the state at window position r and predicts the token at r + d + 2.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gorgon.training.batches import Batch
from gorgon.training.options import MAX_DEPTH

# Folded into fc, a tap's scale shrinks its columns; beyond this ratio int8 rows would round them away.
MAX_TAP_RATIO = 6.0


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    depth: int
    vocab_size: int
    attention_heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    rms_norm_eps: float


class Norm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape.hidden_size))
        self.eps = shape.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Heads(nn.Module):
    weights_file = "model.safetensors"

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def _calibrate(self, batch: Batch) -> None:
        """Matches the starting weights to the size of the base model's activations."""

    def initialise(self, batch: Batch) -> None:
        """Starts every residual branch small, so that untrained heads pass the base model's state through."""
        for name, parameter in self.named_parameters():
            if "linears" in name or name.endswith(("down_proj.weight", "o_proj.weight")):
                parameter.detach().mul_(0.1)
        self._calibrate(batch)

    def tensors(self, token_map: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def config(self, draft_vocab_size: int) -> dict[str, Any]:
        raise NotImplementedError


class Medusa(Heads):
    weights_file = "medusa_lm_head.safetensors"

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.linears = nn.ModuleList(nn.Linear(shape.hidden_size, shape.hidden_size) for _ in range(shape.depth))

    def forward(self, batch: Batch, embedding: Tensor) -> list[Tensor]:
        state = batch.hidden[:, : batch.rows]
        return [state + functional.silu(linear(state)) for linear in self.linears]

    def tensors(self, token_map: Tensor) -> dict[str, Tensor]:
        return {name.replace(".", ".0.linear."): value for name, value in self.linears.state_dict().items()}

    def config(self, draft_vocab_size: int) -> dict[str, Any]:
        return {
            "medusa_num_heads": self.shape.depth,
            "medusa_num_layers": 1,
            "hidden_size": self.shape.hidden_size,
            "vocab_size": self.shape.vocab_size,
        }


class ChainedBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.state_norm, self.token_norm, self.mlp_norm, self.output_norm = (Norm(shape) for _ in range(4))
        self.fc = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias=False)
        self.mlp = Mlp(shape)

    def forward(self, state: Tensor, token: Tensor) -> Tensor:
        x = state + self.fc(torch.cat([self.token_norm(token), self.state_norm(state)], -1))
        return x + self.mlp(self.mlp_norm(x))


class Chained(Heads):
    """One block serves every depth: it sees `depth` times the data, and can draft deeper than it was trained."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.blocks = nn.ModuleList([ChainedBlock(shape)])

    def _calibrate(self, batch: Batch) -> None:
        nn.init.constant_(self.blocks[0].output_norm.weight, _typical_size(batch.hidden[batch.valid]))

    def forward(self, batch: Batch, embedding: Tensor) -> list[Tensor]:
        block, tokens = self.blocks[0], embedding[batch.window]
        state, outputs = batch.hidden[:, : batch.rows], []
        for step in range(1, self.shape.depth + 1):
            state = block(state, tokens[:, step : step + batch.rows])
            outputs.append(block.output_norm(state))
        return outputs

    def tensors(self, token_map: Tensor) -> dict[str, Tensor]:
        return {**self.state_dict(), "token_map": token_map.int()}

    def config(self, draft_vocab_size: int) -> dict[str, Any]:
        return {
            "model_type": "gorgon_chained",
            "hidden_size": self.shape.hidden_size,
            "intermediate_size": self.shape.intermediate_size,
            "num_heads": self.shape.depth,
            "rms_norm_eps": self.shape.rms_norm_eps,
            "vocab_size": self.shape.vocab_size,
            "draft_vocab_size": draft_vocab_size,
        }


class EagleAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj = nn.Linear(2 * shape.hidden_size, shape.attention_heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * shape.hidden_size, shape.kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * shape.hidden_size, shape.kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.attention_heads * shape.head_dim, shape.hidden_size, bias=False)

    def _heads(self, x: Tensor) -> Tensor:
        """[B, T, heads * D] to [B, kv heads, heads per kv head, T, D]."""
        return x.unflatten(-1, (self.shape.kv_heads, -1, self.shape.head_dim)).permute(0, 2, 3, 1, 4)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.shape.head_dim, 2, device=x.device) / self.shape.head_dim
        angles = positions[:, None, None, :, None] * self.shape.rope_theta**-exponents
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def key_value(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotate(self._heads(self.k_proj(x)), positions), self._heads(self.v_proj(x)).contiguous()

    def forward(self, x: Tensor, positions: Tensor, memory: list[tuple[Tensor, Tensor]], mask: Tensor) -> Tensor:
        """Attends to the context (`memory[0]`, under `mask`) and to each row's own earlier draft steps (the rest)."""
        (keys, values), *chain = memory
        query = self._rotate(self._heads(self.q_proj(x)), positions) * self.shape.head_dim**-0.5
        group, length = query.shape[2:4], keys.shape[3]
        scores = (query.flatten(2, 3) @ keys.squeeze(2).mT).unflatten(2, group) + mask
        if chain:
            own = torch.stack([(query * key).sum(-1) for key, _ in chain], -1)
            # Padded to a fixed width, which keeps the rows of the matrix products aligned.
            scores = torch.cat([scores, functional.pad(own, (0, MAX_DEPTH - len(chain)), value=-torch.inf)], -1)
        weights, own = scores.softmax(-1).split([length, scores.shape[-1] - length], -1)
        mixed = (weights.flatten(2, 3) @ values.squeeze(2)).unflatten(2, group)
        for step, (_, value) in enumerate(chain):
            mixed = mixed + own[..., step, None] * value
        return self.o_proj(mixed.permute(0, 3, 1, 2, 4).flatten(2))


class EagleLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (Norm(shape) for _ in range(3))
        self.self_attn = EagleAttention(shape)
        self.mlp = Mlp(shape)

    def join(self, token: Tensor, state: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(token), self.hidden_norm(state)], -1)


class Eagle3(Heads):
    """Trained as it drafts ("training-time test"): every row unrolls its own chain on top of the true context."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.fc = nn.Linear(3 * shape.hidden_size, shape.hidden_size, bias=False)
        self.midlayer = EagleLayer(shape)
        self.norm = Norm(shape)
        # The residual stream grows tenfold with depth; unscaled, the last tap would drown the others.
        self.register_buffer("tap_scale", torch.ones(3))

    def _calibrate(self, batch: Batch) -> None:
        nn.init.constant_(self.norm.weight, _typical_size(batch.hidden[batch.valid]))
        taps = _gather(batch.taps().flatten(2), batch.positions)[batch.valid[:, : batch.rows]]
        sizes = torch.tensor([_typical_size(tap) for tap in taps.chunk(3, -1)])
        self.tap_scale.copy_(1 / sizes.clamp(min=sizes.max() / MAX_TAP_RATIO))

    def _fc_weight(self) -> Tensor:
        return self.fc.weight * self.tap_scale.repeat_interleave(self.shape.hidden_size).to(self.fc.weight.dtype)

    def forward(self, batch: Batch, embedding: Tensor) -> list[Tensor]:
        layer, attention = self.midlayer, self.midlayer.self_attn
        features = functional.linear(batch.taps().flatten(2), self._fc_weight())
        context = layer.join(embedding[batch.tokens.roll(-1, 1)], features)
        everywhere = torch.arange(context.shape[1], device=context.device)
        memory = [attention.key_value(context, everywhere[None])]
        mask = torch.where(everywhere > batch.positions[:, None, None, :, None], -torch.inf, 0).to(context.dtype)

        state, tokens, outputs = _gather(features, batch.positions), embedding[batch.window], []
        for step in range(self.shape.depth):
            x = layer.join(tokens[:, step + 1 : step + 1 + batch.rows], state)
            if step:
                memory.append(attention.key_value(x, batch.positions + step))
            state = state + attention(x, batch.positions + step, memory, mask)
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            outputs.append(self.norm(state))
        return outputs

    def tensors(self, token_map: Tensor) -> dict[str, Tensor]:
        tensors = {name: value for name, value in self.state_dict().items() if name != "tap_scale"}
        drafted = torch.zeros(self.shape.vocab_size, dtype=torch.bool).index_fill(0, token_map, True)
        offsets = token_map - torch.arange(len(token_map))
        return {**tensors, "fc.weight": self._fc_weight().detach(), "d2t": offsets, "t2d": drafted}

    def config(self, draft_vocab_size: int) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "hidden_size": self.shape.hidden_size,
            "intermediate_size": self.shape.intermediate_size,
            "num_attention_heads": self.shape.attention_heads,
            "num_key_value_heads": self.shape.kv_heads,
            "head_dim": self.shape.head_dim,
            "rms_norm_eps": self.shape.rms_norm_eps,
            "rope_theta": self.shape.rope_theta,
            "vocab_size": self.shape.vocab_size,
            "draft_vocab_size": draft_vocab_size,
        }


HEADS: dict[str, type[Heads]] = {"medusa": Medusa, "chained": Chained, "eagle3": Eagle3}


def _gather(x: Tensor, positions: Tensor) -> Tensor:
    return x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1]))


def _typical_size(rows: Tensor) -> float:
    """The median, because a few rows are thousands of times larger than the rest."""
    return max(float(rows.float().square().mean(-1).sqrt().median()), 1e-6)
