"""Blocks that model families and drafters share. Each declares its weights once, and emits Relax when called."""
