import pytest
import transformers

from gorgon import GorgonError
from gorgon.runtime.options import Options
from gorgon.runtime.text.generation_config import GenerationConfig

APPLIED = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "do_sample", "suppress_tokens"}
# These change how transformers computes or reports an answer, or they only tune a method that another key turns on.
HARMLESS_WORDS = (
    "cache assistant output_ _token_id compile batching prefill lookup lookbehind matching speculation use_mtp "
    "return_dict low_memory renormalize remove_invalid early_stopping length_penalty diversity beam_groups version"
).split()


def noted(caplog, fields, biases=1024):
    caplog.clear()
    GenerationConfig(fields).note_unapplied("model", token_limit=100, biases=biases, context=4096)
    return "".join(caplog.messages)


def test_every_key_of_transformers_is_applied_named_or_harmless(caplog):
    keys = {key for key in transformers.GenerationConfig().to_dict() if not key.startswith("_")} - APPLIED
    silent = {key for key in keys if key not in noted(caplog, {key: 3})}
    assert {key for key in silent if not any(word in key for word in HARMLESS_WORDS)} == set()
    assert {"forced_eos_token_id", "exponential_decay_length_penalty", "max_length"} <= keys - silent


def test_neutral_values_need_no_note(caplog):
    neutral = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "bad_words_ids": [], "max_new_tokens": None}
    assert not noted(caplog, {**neutral, "max_length": 4096, "token_healing": False})


def test_more_suppressed_tokens_than_biases_are_noted(caplog):
    assert not noted(caplog, {"suppress_tokens": [1, 2, 2, 3, 100, -1]}, biases=3)
    assert "suppress_tokens beyond the first 3" in noted(caplog, {"suppress_tokens": [1, 2, 3, 4]}, biases=3)


def test_suppressed_tokens_leave_less_room_for_biases(plain):
    limits = plain.manifest.limits
    biases = dict.fromkeys(range(limits.biases - 1), 1.0)
    with pytest.raises(GorgonError, match=f"give at most {limits.biases - 2}"):
        Options.resolve({"logit_bias": biases}, {}, 10**5, limits, suppressed=[5000, 5001])


def test_sampling_without_a_temperature_is_at_1():
    assert GenerationConfig({"do_sample": True, "top_k": 64}).defaults == {"temperature": 1, "top_k": 64}


@pytest.mark.parametrize("value", [5, "5", [1.5], [[1]], [True]])
def test_malformed_suppress_tokens(value):
    with pytest.raises(GorgonError, match=r"suppress_tokens in generation_config\.json .* list of token ids"):
        GenerationConfig({"suppress_tokens": value})
