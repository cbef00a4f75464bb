"""Runs a library on the CPU."""
