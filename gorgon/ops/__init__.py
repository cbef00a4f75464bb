"""The engine's recurrent kernels as operators on DLPack tensors. See docs/operators.md."""

from gorgon.ops.recurrent import causal_conv1d_update, gated_delta_rule_update, selective_state_update
from gorgon.ops.rwkv import rwkv6_update, rwkv7_update

__all__ = ["causal_conv1d_update", "gated_delta_rule_update", "rwkv6_update", "rwkv7_update", "selective_state_update"]
