"""Checkpoints whose safetensors are quantised already: AWQ, GPTQ, compressed-tensors, MXFP4 and FP8."""

from gorgon.checkpoints.quantized.checkpoint import QuantizedCheckpoint
from gorgon.checkpoints.quantized.schemes import is_quantized

__all__ = ["QuantizedCheckpoint", "is_quantized"]
