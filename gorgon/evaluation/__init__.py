"""Measures an engine: its agreement with transformers, and what speculation gains."""
