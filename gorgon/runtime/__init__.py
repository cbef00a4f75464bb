"""Runs a compiled library. Needs neither TVM, torch nor transformers."""
