"""A package outside Gorgon that adds a family and a pass. The tests install a copy of it."""
