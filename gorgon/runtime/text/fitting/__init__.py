"""Fits a chat to what its template accepts."""
