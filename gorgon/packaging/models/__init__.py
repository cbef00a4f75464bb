"""Lists, updates and removes what is on disk for each model."""
