"""Makes a release's folder, from inside a checkout of that release: `python -m tests.release.make NAME [STEP ...]`."""

import os
import sys
import tempfile
from pathlib import Path

from tests.release.make import checkpoints, gpu, records, stored

STEPS = {
    "checkpoints": checkpoints.make_checkpoints,
    "logits": records.make_logits,
    "predictable": checkpoints.make_predictable,
    "heads": stored.make_heads,
    "calibrations": stored.make_calibrations,
    "calibrated-logits": records.make_calibrated_logits,
    "bundles": stored.make_bundles,
    "gpu-bundles": gpu.make_gpu_bundles,
    "answers": records.make_answers,
    "surface": records.make_surface,
    "package": records.make_package_record,
}


def main(name, *steps):
    release = Path(__file__).parent.parent / name
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GORGON_HOME=home, GORGON_DEVICE="cpu")
        for step in steps or STEPS:
            STEPS[step](release)


if __name__ == "__main__":
    main(*sys.argv[1:])
