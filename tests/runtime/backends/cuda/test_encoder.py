"""A vision tower on a GPU, which takes the GPU's memory only when an image comes."""

import pytest

from gorgon import Engine, GorgonError
from gorgon.runtime.scheduling.memory import Footprint
from tests.support.families.cases_siglip import IDEFICS3
from tests.support.families.siglip import encodes_as


def test_the_tower_is_uploaded_at_the_first_image_if_there_is_room(emulator, saved, monkeypatch):
    emulator.plug_in(monkeypatch)
    model, folder = saved(IDEFICS3)
    used = emulator.variable("used")
    hidden = emulator.variable("hidden")
    with Engine(folder, "f16", "off", device="cuda") as engine:
        before = used.value
        hidden.value = emulator.variable("memory").value - before - 1000  # another process takes the rest
        with pytest.raises(GorgonError, match=r"no room for the \d+ MB of the model's encoder"):
            engine.internals.library.load_encoder()
        assert used.value == before
        assert engine.generate("Hi", max_tokens=2).token_ids

        hidden.value = 0
        before = used.value
        assert encodes_as(engine, model, tolerance=5e-3)
        assert used.value - before >= Footprint.of(engine.manifest).tower
    assert used.value == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "tolerance"), [("f16", 5e-3), ("q8", 5e-2)])
def test_the_tower_matches_transformers_on_a_card(saved, quantization, tolerance):
    model, folder = saved(IDEFICS3)
    with Engine(folder, quantization, "off", device="cuda") as engine:
        assert encodes_as(engine, model, tolerance)
