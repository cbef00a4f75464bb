"""Tool calls: how a model writes them, the grammar that holds it to that, and how they are read."""
