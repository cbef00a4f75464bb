"""All that a release documented is still there. Additions are free."""

import pytest

from tests.release.support import x86_64_linux
from tests.release.surface import PARTS

pytestmark = x86_64_linux


@pytest.mark.parametrize("part", PARTS)
def test_the_recorded_facts_still_hold(release, part):
    recorded = (release / "surface" / f"{part}.txt").read_text(encoding="utf-8").splitlines()
    assert recorded
    lost = sorted(set(recorded) - PARTS[part].observe(release))
    assert not lost, "these no longer hold:\n" + "\n".join(lost)
