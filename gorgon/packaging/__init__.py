"""The JIT cache and movable bundles."""
