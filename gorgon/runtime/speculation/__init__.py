"""One step of the loop: draft, verify, accept and commit."""
