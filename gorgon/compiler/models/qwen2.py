"""Qwen2 and Qwen2.5: biased queries, keys and values, and a sliding window in the later layers."""

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly


class Qwen2(Assembly):
    layer_kinds = (FULL, SLIDING)

    def attention_biases(self) -> tuple[bool, bool]:
        return True, False


build = Qwen2.build
