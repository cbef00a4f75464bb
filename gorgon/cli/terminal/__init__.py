"""The conversation behind `gorgon chat` and `gorgon run`."""
