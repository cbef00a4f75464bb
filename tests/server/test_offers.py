"""What is wrong with the operator's list of models is reported at the start."""

import shutil

import pytest

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.server.models import Models
from gorgon.server.offers import read_offers
from gorgon.server.settings import Settings
from tests.release.support import RELEASES
from tests.support.folders import snapshot
from tests.support.gguf_models import llama, write
from tests.support.hub import mock_hub


@pytest.mark.parametrize(
    ("sources", "names", "shared", "own", "message"),
    [
        (["ant", "/no/such/folder"], [], {}, [], "'/no/such/folder' is neither a folder"),
        (["ant", "/no/such/folder"], ["a", "b"], {}, [], "'/no/such/folder' is neither a folder"),
        (["ant", "ant"], [], {}, [], "are both named 'ant'; give --model-name"),
        (["ant", "bee"], ["a", "a"], {}, [], "are both named 'a'"),
        (["ant", "bee"], ["a"], {}, [], "once for each model"),
        (["ant", "bee"], ["a", ""], {}, [], "is empty"),
        (["ant", "bee"], [], {"quantization": "q3"}, [], "quantization"),
        (["ant", "bee"], [], {"threads": 0}, [], "threads"),
        (["ant", "bee"], [], {"draft": "d"}, [], "as --model-option NAME:draft=d"),
        (["ant", "bee"], [], {"adapter": "d"}, [], "as --model-option NAME:adapter=d"),
        (["ant", "bee"], [], {"learned_file": "f"}, [], "as --model-option NAME:learned-file=f"),
        (["ant", "bee"], [], {}, ["ant:trace=f", "bee:trace=./f"], "would be written twice"),
        (["ant", "bee"], [], {}, ["ant:draft=/no/such/draft"], "'/no/such/draft' is neither"),
        (["ant", "bee"], [], {}, ["ant:adapter=/no/such/lora"], "'/no/such/lora' is neither"),
        (["ant", "bee"], [], {}, ["cat:threads=1"], "name one of ant, bee"),
        (["ant", "bee"], [], {}, ["ant:max-memory=1"], "no option 'max-memory' of its own"),
        (["ant", "bee"], [], {}, ["ant:threads=many"], "threads"),
        (["ant", "bee"], [], {}, ["threads=1"], "is not NAME:OPTION=VALUE"),
    ],
)
def test_a_mistake_is_named(trio, sources, names, shared, own, message):
    with pytest.raises(GorgonError, match=message):
        read_offers([str(trio.folders.get(source, source)) for source in sources], names, shared, own)


def test_a_bad_default_is_named_before_any_load(trio):
    offers = read_offers([str(folder) for folder in trio.folders.values()], [], {"draft": "none"}, [])
    with pytest.raises(GorgonError, match="temperature"):
        Models(offers, Settings(request_defaults={"temperature": -1}))


def test_bundles_and_models_whose_source_is_gone_have_their_engines_names(trio, tmp_path):
    gone = shutil.copytree(trio.folders["ant"], tmp_path / "gone")
    options = {"quantization": "f32", "speculation": "lookup"}
    Engine(gone, **options).close()
    shutil.rmtree(gone)
    sources = [str(gone), str(RELEASES[0] / "bundles" / "eagle3")]
    assert [offer.name for offer in read_offers(sources, [], options, [])] == ["gone", "predictable"]


def test_a_gguf_on_the_hub_is_named_and_checked_by_its_header(trio, tmp_path, monkeypatch):
    metadata, tensors = llama()
    repos = {}
    for name, changes in {"good": {}, "odd": {"general.architecture": "odd"}}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name / "model-F16.gguf", metadata | changes, tensors)
        repos[f"org/{name}"] = snapshot(tmp_path / name)
    ant = str(trio.folders["ant"])
    with mock_hub(repos, tmp_path / "hub", monkeypatch):
        offer, _ = read_offers(["org/good", ant], [], {}, ["ant:draft=org/good"])
        with pytest.raises(GorgonError, match="architecture 'odd'"):
            read_offers(["org/odd", ant], [], {}, [])
        with pytest.raises(GorgonError, match="Q8_0"):
            read_offers(["org/good:Q8_0", ant], [], {}, [])
        assert list(tmp_path.glob("hub/*/blobs/*")) == []
        assert offer.name == Checkpoint.open("org/good").name
