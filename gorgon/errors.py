"""The one exception type for failures that a user can cause or cure."""


class GorgonError(Exception):
    """An expected failure. Its message is one line that names the cause and the cure."""
