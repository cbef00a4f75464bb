"""Records a release's logits, and compares others with them bit for bit."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.release.support import read_json, sha256, write_json

# Longer than a prefill chunk of 256 rows, and so than a page of 64. Tokens 0 and 1 are special.
PROMPT = [2 + (index * index // 3 + 7 * index) % 256 for index in range(300)]
# The first row has no context, and the last has all of it. They are kept whole, to tell how large a difference is.
_KEPT_ROWS = [0, -1]
# Each model and precision whose logits are recorded.
ALL = [
    *(("llama", precision) for precision in ("f32", "f16", "q8", "q4")),
    *(("qwen2_moe", precision) for precision in ("f32", "f16", "q8", "q4")),
    *(("qwen3_5_text", precision) for precision in ("f32", "f16", "q8", "q4")),
    # Which of this family's matrices get more bits at q4 is not pinned.
    *(("granitemoehybrid", precision) for precision in ("f32", "f16", "q8")),
]


def record_logits(release, case, logits):
    """Adds to the release's record. A case's name ends with its variant."""
    digests_path = release / "logits.json"
    rows_path = release / "logits.safetensors"
    digests = read_json(digests_path) if digests_path.exists() else {}
    rows = load_file(rows_path) if rows_path.exists() else {}
    digests[case] = sha256(logits)
    rows[case] = logits[_KEPT_ROWS]
    write_json(digests_path, digests)
    save_file(rows, rows_path)


def assert_recorded_logits(release, case, logits):
    recorded_rows = load_file(release / "logits.safetensors")[case]
    np.testing.assert_array_equal(logits[_KEPT_ROWS], recorded_rows, f"the first and last rows of {case}", strict=True)
    assert sha256(logits) == read_json(release / "logits.json")[case], f"{case} differs in its inner rows only"
