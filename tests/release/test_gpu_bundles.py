"""Today's engine replays the launch plans of each release's GPU bundles. These tests need no TVM."""

import json
import sys

import numpy as np
import pytest

from tests.release.answers import assert_speculated
from tests.release.support import read_json, run, runnable_variants, x86_64_linux

pytestmark = x86_64_linux

_LOGPROB_TOLERANCE = 0.02  # a GPU's matmuls take float16 inputs, and the record is the CPU's in float32


def check(release, name, **variables):
    """Runs the bundle in a process of its own, since a process loads only one driver."""
    answer = json.loads(run(sys.executable, "-m", "tests.release.answers", release / "bundles" / name, **variables))
    recorded = read_json(release / "answers.json")["gpu"]
    assert answer["tokens"] == recorded["tokens"]
    np.testing.assert_allclose(answer["logprobs"], recorded["logprobs"], rtol=0, atol=_LOGPROB_TOLERANCE)
    assert_speculated(answer)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["best", "sm_80"])
def test_a_bundle_speculates_on_a_card(release, variant):
    check(release, "cuda", **({} if variant == "best" else {"GORGON_ISA": variant}))


def test_a_bundle_speculates_on_the_release_s_emulator(release):
    """Its cubins are the release's CUDA C compiled for a CPU, and its driver is the release's stand-in."""
    if "avx2" not in runnable_variants():
        pytest.skip("the emulated GPU needs AVX2")
    check(release, "cuda_emulated", LD_LIBRARY_PATH=str(release / "driver"))
