"""Draft-head training. Needs torch."""
