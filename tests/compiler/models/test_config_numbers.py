"""A config's number that is null, text, not finite, negative or of another type is refused by its key."""

import copy
import math

import pytest

from gorgon import Engine, GorgonError
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model
from tests.support import tiny
from tests.support.drafters.layouts import edit_config
from tests.support.families.case import all_cases

BAD_VALUES = [None, "n/a", "64", math.nan, math.inf, -math.inf, -3, True, [1], {"value": 1}, 10**40]
# Where null asks for a default or turns a feature off, as it does in transformers.
NULLABLE = {
    *("head_dim", "num_key_value_heads", "n_inner", "sliding_window", "partial_rotary_factor", "time_step_limit"),
    *("attn_logit_softcapping", "final_logit_softcapping", "original_max_position_embeddings", "mlp_only_layers"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "moe_latent_size"),
    *("no_rope_layers", "llama_4_scaling_beta"),
}
RWKV_NULLABLE = {"intermediate_size"}
# A short mrope_section serves for text, and test_images.py has its refusal of images.
MEANINGFUL = [("sliding_window", 10**40), ("mlp_only_layers", [1]), ("mrope_section", [1])]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "beta_fast": 16, "beta_slow": 2, "mscale": 0.7, "mscale_all_dim": 0.9}
ORIGINAL = {"original_max_position_embeddings": 128}
OLDER_SPELLINGS = {
    name: {**tiny.CONFIG, "model_type": "llama", "rope_parameters": None, "rope_theta": 500.0, "rope_scaling": scaling}
    for name, scaling in {"plain": None, "llama3": LLAMA3 | ORIGINAL, "yarn": YARN | ORIGINAL}.items()
}


def places_of_numbers(value, place=()):
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "vision_config":
                yield from places_of_numbers(item, (*place, key))
    elif isinstance(value, list) and value and type(value[0]) in (int, float):
        yield from (place, (*place, 0))
    elif type(value) in (int, float):
        yield place


def with_value(config, place, value):
    changed = holder = copy.deepcopy(config)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    return changed


def faults(config):
    """Lists the bad values that change the model, or that fail without naming their key."""
    original = build_model(config, Store("target", "f32"))
    nullable = NULLABLE | (RWKV_NULLABLE if config["model_type"].startswith("rwkv") else set())
    found = []
    for place in places_of_numbers(config):
        key = next(key for key in reversed(place) if isinstance(key, str))
        for value in BAD_VALUES:
            if (key, value) in MEANINGFUL or (value is None and place[-1] in nullable):
                continue
            try:
                if build_model(with_value(config, place, value), Store("target", "f32")) != original:
                    found.append((place, value, "accepted"))
            except GorgonError as error:
                if key not in str(error) or "\n" in str(error):
                    found.append((place, value, str(error)))
    return found


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_each_number_of_a_family_is_refused_by_its_key_or_never_read(case):
    assert faults(case.saved_config()) == []


@pytest.mark.parametrize("name", OLDER_SPELLINGS)
def test_so_are_the_older_spellings_of_rope(name):
    assert faults(OLDER_SPELLINGS[name]) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta in .*config.json is null"),
        ({"rope_parameters": {"rope_theta": math.nan}}, "rope_parameters.rope_theta in .*config.json.* is NaN"),
        ({"rope_scaling": "yarn"}, 'rope_scaling in .*config.json.* is "yarn"; give an object'),
        ({"vocab_size": "n/a"}, 'vocab_size in .*config.json.* is "n/a"; give a positive whole number'),
    ],
)
def test_the_engine_names_the_key(tmp_path, change, message):
    edit_config(tiny.save(tiny.make_model(), tmp_path), **change)
    with pytest.raises(GorgonError, match=message):
        Engine(tmp_path)
