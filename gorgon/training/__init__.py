"""Learns from a model's own text: draft heads, which need torch, and calibrations, which do not."""
