"""Imports a model into Relax, runs the passes, and generates a library through one of the back ends."""
