"""Plumbing that every part uses: files, the host machine, progress and source digests."""
