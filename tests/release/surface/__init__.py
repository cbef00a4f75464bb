"""Describes the documented surface as a set of facts, one line each. A release's facts must all stay true.

Each part has an `observe(release)` that returns the facts of the installed Gorgon. So that additions break nothing, a
fact says only that something is there.
"""

from tests.release.surface import commands, java, python, server, swift

PARTS = {"python": python, "commands": commands, "server": server, "java": java, "swift": swift}
