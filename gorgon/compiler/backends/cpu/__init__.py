"""Compiles for CPUs."""
