"""Makes a release's folder, from inside a checkout of that release: `python -m tests.release.make NAME [STEP ...]`."""

import os
import sys
import tempfile
from pathlib import Path

from tests.release.make import checkpoints, records

STEPS = {
    "checkpoints": checkpoints.make_checkpoints,
    "logits": records.make_logits,
}


def main(name, *steps):
    release = Path(__file__).parent.parent / name
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GORGON_HOME=home, GORGON_DEVICE="cpu")
        for step in steps or STEPS:
            STEPS[step](release)


if __name__ == "__main__":
    main(*sys.argv[1:])
