"""The tiny Llama's sizes, and transformers as its teacher."""

import torch

from gorgon.training.torch_teacher import TorchTeacher

VOCAB, HIDDEN, DEPTH, TAPS = 288, 64, 3, (2, 3, 4)


def torch_teacher(base, *_, stop_ids=(1,)):
    return TorchTeacher(base.checkpoint, stop_ids, 1.0, "cpu", torch.float32, 10**8)
