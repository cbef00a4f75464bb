"""Gemma 4's layers, without per-layer embeddings or experts."""

from gorgon.compiler.models.gemma4_text import Gemma4

build = Gemma4.build
