"""Gorgon: an on-device LLM engine."""
