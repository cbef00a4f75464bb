import pytest

from gorgon import Engine
from tests.packaging.apps.projects import Project
from tests.support import tiny


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Every device compiles it for each of its instruction sets, so it has as few distinct kernels as can be."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny.make_model(num_hidden_layers=1, head_dim=16, attention_bias=False, mlp_bias=False, **sizes)
    return tiny.save(model, tmp_path_factory.mktemp("small"))


@pytest.fixture
def project(small_folder, tmp_path):
    return Project(tmp_path, small_folder)


@pytest.fixture(scope="session")
def host_dist(small_folder, tmp_path_factory):
    """Packaged, and then parted from its config and its checkpoint."""
    project = Project(tmp_path_factory.mktemp("host"), small_folder)
    project.package("host", {}, {"model_id": "hosted", "bundle_weight": False, "model_url": "HF://org/hosted"})
    return project.move_away()


@pytest.fixture(scope="session")
def host_engine(host_dist):
    with Engine(host_dist / "bundle" / "small", speculation="off", threads=1) as engine:
        yield engine
