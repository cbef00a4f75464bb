"""Qwen3: a norm over each head of the queries and keys."""

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly


class Qwen3(Assembly):
    layer_kinds = (FULL, SLIDING)
    head_norms = True


build = Qwen3.build
