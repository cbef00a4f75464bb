"""MiMo: Qwen2, with an MTP layer in the checkpoint."""

from gorgon.compiler.models.qwen2 import Qwen2

build = Qwen2.build
