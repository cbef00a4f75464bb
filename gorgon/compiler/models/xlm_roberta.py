"""XLM-RoBERTa: RoBERTa with another vocabulary."""

from gorgon.compiler.models.roberta import build

__all__ = ["build"]
