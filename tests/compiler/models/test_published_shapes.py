"""Published configs are accepted, and the kernels can be built at their sizes, which tiny checkpoints do not show."""

import pytest

from gorgon.compiler.backends import find_backend
from gorgon.compiler.build import build_library
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import build_model, with_defaults
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.backends import Target
from gorgon.formats.manifest import Manifest
from tests.support.families.published import CONFIGS

CUDA = "cuda"


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_is_accepted(name):
    model = build_model(CONFIGS[name], WeightScope("target", "q4"))
    assert len(model.layers) == with_defaults(CONFIGS[name]).get_text_config().num_hidden_layers


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_kernels_fit_a_gpu_with_little_shared_memory(name, tmp_path, monkeypatch):
    """Lowering refuses a launch that exceeds the card's limits. Making machine code would take ten times as long."""
    monkeypatch.setattr(find_backend(CUDA), "generate", lambda module, build: None)
    build_library(LibraryRequest(CONFIGS[name], "q4", Target(CUDA, ("sm_86",))), tmp_path)
    assert "verify" in Manifest.read(tmp_path).entries
