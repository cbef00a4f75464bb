"""Failures that a user can cause or cure."""


class GorgonError(Exception):
    """An expected failure. Its message is one line that names the cause and the cure."""


class DiskFull(GorgonError):
    """A disk has no room left, or the user's quota on it is spent."""


class FileOverwritten(GorgonError):
    """A file of a running model was written into. The engine has stopped."""


class QueueFull(GorgonError):
    """The engine has `max_queue` requests waiting. The same request may succeed later."""


class PromptTooLong(GorgonError):
    """The prompt does not fit the context."""
