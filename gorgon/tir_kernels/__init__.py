"""Gorgon's operators (`ops`), the language that their kernels are written in (`dsl`), and each back end's schedules."""
