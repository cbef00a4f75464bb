"""Where Gorgon keeps things between runs."""

import os
from pathlib import Path

from gorgon.support.files import expand_home


def gorgon_home() -> Path:
    """Returns the folder of the JIT cache, trained heads, calibrations, logs and the terminal's history."""
    if home := os.environ.get("GORGON_HOME"):
        return expand_home(home).absolute()
    import platformdirs

    return platformdirs.user_cache_path("gorgon", appauthor=False)
