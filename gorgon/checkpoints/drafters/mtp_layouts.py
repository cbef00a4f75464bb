"""Where the published layouts keep the parts of a multi-token-prediction (MTP) layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MtpLayout:
    block: str  # the prefix of its decoder layer
    token_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    hidden_first: bool = False  # in the projection's input
    count_key: str = ""  # by which a model's config says that its checkpoint holds such layers


def _within(block: str, hidden_first: bool = False, count_key: str = "") -> MtpLayout:
    """Returns a layout that keeps every part under the prefix of its decoder layer."""
    token, hidden, final = (f"{block}{name}_layernorm" for name in ("token", "hidden", "final"))
    return MtpLayout(block, token, hidden, f"{block}input_proj", final, hidden_first, count_key)


_QWEN = MtpLayout(
    "mtp.layers.0.",
    "mtp.pre_fc_norm_embedding",
    "mtp.pre_fc_norm_hidden",
    "mtp.fc",
    "mtp.norm",
    count_key="mtp_num_hidden_layers",
)
LAYOUTS = {
    "speculators": _within("mtp_layers.0."),
    "mimo": _within("model.mtp_layers.0.", hidden_first=True, count_key="num_nextn_predict_layers"),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_next": _QWEN,
}
LAYOUT_OF_FAMILY = {
    **{family: family for family in ("mimo", "qwen3_5", "qwen3_5_moe", "qwen3_next")},
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
}
