"""Regular expressions for many fixed texts."""

import itertools
import os
import re


def longest_of(texts: list[str]) -> str:
    """Returns a pattern for the longest of the sorted texts that matches.

    It is shaped as their prefix tree. With a flat list, `re` would try each at every "<", and hold the GIL for seconds.
    """
    shared = os.path.commonprefix(texts)  # noqa: RUF071 - these are not paths
    rests = [text[len(shared) :] for text in texts]
    branches = [longest_of(list(group)) for first, group in itertools.groupby(rests, lambda rest: rest[:1]) if first]
    ending = f"(?:{'|'.join(branches)}){'' if rests[0] else '?'}" if branches else ""
    return re.escape(shared) + ending
