"""Mistral: Llama without biases, and with a sliding window."""

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly


class Mistral(Assembly):
    layer_kinds = (FULL, SLIDING)

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False


build = Mistral.build
