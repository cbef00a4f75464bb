"""Decides which sequences run in each step, and which memory they hold."""
