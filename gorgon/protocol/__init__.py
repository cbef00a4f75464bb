"""One inner request, and the protocols that translate to and from it."""
