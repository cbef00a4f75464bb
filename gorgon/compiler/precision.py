"""Which matrices of a 4-bit model get more bits. It follows from names and depth alone, never from weight values."""

import re

_LAYER = re.compile(r"(?:^|\.)(\d+)\.")
_ATTENTION_INPUTS = re.compile(r"\b(v_proj|qkv_proj|c_attn)\.weight")
_MLP_OUTPUT = re.compile(r"\b(down_proj|mlp\.c_proj)\.weight")
_MLP_INPUT = re.compile(r"\b(up_proj|gate_up_proj|c_fc)\.weight")


def mixed_format(name: str, layers: int) -> str:
    """The format of the matrix `name` in a model of that depth."""
    if not (found := _LAYER.search(name)):
        return "q4"
    layer = int(found[1])
    # A few huge activations are born in the first MLPs and cancelled in the last, and magnify those weights' errors.
    if layer >= layers - 2 and _MLP_INPUT.search(name):
        return "q6"
    if (layer < 4 or layer == layers - 1) and _MLP_OUTPUT.search(name):
        return "q6"
    return "q5" if _ATTENTION_INPUTS.search(name) else "q4"
