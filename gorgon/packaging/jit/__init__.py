"""Compiles and converts a model on its first load, and keeps the results."""
