"""A vision tower costs nothing until an image comes, and then goes wherever the model's other weights go."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gorgon import Engine, GorgonError
from gorgon.compiler.importer import import_model
from gorgon.formats.bundle import verify_bundle
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.scheduling.memory import Footprint, MemoryPolicy, plan_memory
from gorgon.server.budget import Budget, BudgetedEngine
from tests.packaging.models.conftest import answer, kinds, models
from tests.support.families.cases_siglip import IDEFICS3
from tests.support.families.siglip import encodes_as
from tests.support.folders import snapshot
from tests.support.hub import commit

TOWER_FILE = "vision.safetensors"


@pytest.fixture
def model(saved):
    return saved(IDEFICS3)[0]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved(IDEFICS3)[1], tmp_path / "sighted")


def load(name, **options):
    return Engine(name, "f32", threads=1, **options)


def is_mapped(folder):
    return any(str(folder) in line and TOWER_FILE in line for line in Path("/proc/self/maps").read_text().splitlines())


def drop_a_tower_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.vision_model.post_layernorm.bias"]
    save_file(tensors, folder / "model.safetensors")


def test_text_neither_converts_nor_maps_the_tower(model, folder, home):
    with load(folder) as engine:
        engine.generate("Hi", max_tokens=2)
        assert not list(home.rglob(TOWER_FILE))
        assert not any(spec.name.startswith("vision.") for spec in engine.manifest.tensors)
        assert encodes_as(engine, model)
        assert is_mapped(home)
    with load(folder) as engine:
        engine.generate("Hi", max_tokens=2)
        assert not is_mapped(home)

    assert "(vision)" in models("list", folder)
    shutil.rmtree(folder)
    with load(folder) as engine:
        assert encodes_as(engine, model)
    models("rm", folder)
    assert kinds() == []


def test_a_tower_that_was_never_converted_needs_the_source(folder):
    expected = answer(folder)
    shutil.rmtree(folder)
    assert answer(folder) == expected
    with load(folder) as engine, pytest.raises(GorgonError, match="weights for images are not converted"):
        engine.internals.library.load_encoder()


def test_removing_the_download_converts_the_tower_first(model, folder, hub):
    commit(hub, "org/tiny", snapshot(folder))
    answer("org/tiny")
    assert "Removed download" in models("rm", "--source", "org/tiny")
    hub.requests.clear()
    with load("org/tiny") as engine:
        assert encodes_as(engine, model)
    assert hub.requests == []


def test_text_runs_without_the_towers_tensors(folder):
    expected = answer(folder)
    drop_a_tower_tensor(folder)
    assert answer(folder) == expected
    with load(folder) as engine, pytest.raises(GorgonError, match=r"has no tensor .*post_layernorm.bias"):
        engine.internals.library.load_encoder()


def test_text_compiles_without_a_tower_whose_config_is_unsupported(folder):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "mish"
    (folder / "config.json").write_text(json.dumps(config))
    imported = import_model(ModelBuild.make(folder, "f32").request)
    assert "verify" in imported.program.entry_points
    assert imported.encoder is None
    assert "'mish'" in imported.image_refusal


def test_the_plan_leaves_the_tower_spare_memory_and_never_a_sequences(folder):
    with load(folder) as engine:
        manifest = engine.manifest
    footprint = Footprint.of(manifest)
    text = footprint.fixed + footprint.sequence(manifest.limits.context)
    roomy = plan_memory(manifest, None, MemoryPolicy(text + footprint.tower, 0))
    assert (roomy.shortened, roomy.encoder_refusal) == (False, "")
    assert footprint.fixed + footprint.pool_bytes(roomy.blocks) == text
    with load(folder, max_memory=text) as engine:
        assert engine.context_window_size == manifest.limits.context
        with pytest.raises(GorgonError, match=r"images need \d+ MB more.*raise max_memory"):
            engine.internals.library.load_encoder()


def test_a_servers_budget_counts_the_tower_once_it_is_loaded(folder):
    claims = []
    with BudgetedEngine(folder, Budget(models=2), claims.append, quantization="f32", threads=1) as engine:
        [claim] = claims
        before = claim.touched(engine)
        engine.library.load_encoder()
        assert claim.touched(engine) - before == claim.footprint.tower > 0
        pools = engine.internals.scheduler.allocator.pools
        assert claim.most == claim.touched(engine) + claim.footprint.pool_bytes(
            {role: pools[role].size for role in pools}
        )


def test_a_bundle_carries_the_tower_and_checks_it_at_the_first_image(model, folder, tmp_path, caplog):
    bundle = tmp_path / "bundle"
    write_bundle(ModelBuild.make(folder, "f32"), bundle)
    verify_bundle(bundle)
    with load(bundle) as engine:
        logits = engine.logits([1, 2, 3])
        assert not is_mapped(bundle)
        assert encodes_as(engine, model)

    (bundle / TOWER_FILE).write_bytes((bundle / TOWER_FILE).read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(GorgonError, match=f"{TOWER_FILE} is damaged"):
        verify_bundle(bundle)
    with load(bundle) as engine, pytest.raises(GorgonError, match=f"{TOWER_FILE} is missing or damaged"):
        engine.internals.library.load_encoder()

    (bundle / TOWER_FILE).unlink()
    with load(bundle) as engine, pytest.raises(GorgonError, match="has no weights for images"):
        engine.internals.library.load_encoder()

    drop_a_tower_tensor(folder)
    complete_bundle(str(folder), bundle)
    assert "will take no images" in caplog.text
    with load(bundle) as engine:
        assert np.array_equal(engine.logits([1, 2, 3]), logits)
        with pytest.raises(GorgonError, match="has no weights for images"):
            engine.internals.library.load_encoder()
