"""Which files of a folder, or of a repository, make up a checkpoint."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from gorgon.checkpoints import mlc, text
from gorgon.checkpoints.embedder_files import embedder_sources
from gorgon.checkpoints.hub.gguf_files import gguf_models
from gorgon.errors import GorgonError
from gorgon.support.files import read_json

SAFETENSORS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = ("config.json", mlc.CONFIG_FILE, ADAPTER_CONFIG)
# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")

# The files that hold or index the weights, in order of preference.
_SAFETENSORS = ("model.safetensors", SAFETENSORS_INDEX, "medusa_lm_head.safetensors")
_PICKLES = ("medusa_lm_head.pt", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def small_files(names: Collection[str]) -> list[str]:
    """Returns those of `names` that are read before the weights, with the config first. An adapter is all small."""
    wanted = (config_name(names), *text.text_sources(names), *QUANTIZATION_FILES, *adapter_files(names))
    return [name for name in dict.fromkeys([*wanted, *embedder_sources(names)]) if name in names]


def adapter_files(names: Collection[str]) -> list[str]:
    """Returns an adapter's config and its weights, or nothing if there is no adapter among `names`."""
    weights = [name for name in _ADAPTER_WEIGHTS if name in names]
    return [ADAPTER_CONFIG, *weights[:1]] if ADAPTER_CONFIG in names else []


def holds_only_gguf(names: Collection[str]) -> bool:
    """Returns whether GGUF files are the only weights. Many such repositories have a config.json too."""
    has_others = ADAPTER_CONFIG in names or (choose_weights(names) and config_name(names) in names)
    return not has_others and bool(gguf_models(names))


def is_mlc(folder: Path) -> bool:
    """Returns whether the folder holds a checkpoint that MLC LLM converted."""
    return config_name(file_names(folder)) == mlc.CONFIG_FILE


def is_pth(path: Path) -> bool:
    """Returns whether a file is named as RWKV's bare weights are."""
    return path.suffix == ".pth"


def main_weight_file(folder: Path) -> Path:
    """Returns the file that holds a folder's weights or lists their shards."""
    main = choose_weights(file_names(folder))
    if main is None:
        needed = mlc.INDEX_FILES[0] if is_mlc(folder) else f"model.safetensors, or its shards and {SAFETENSORS_INDEX}"
        raise GorgonError(f"{folder} has no weights; it needs {needed}")
    return folder / main


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that hold a folder's weights, without their index. It checks that they all exist."""
    main = main_weight_file(folder)
    paths = [folder / name for name in listed_shards(main)]
    for path in paths:
        if not path.is_file():
            raise GorgonError(f"{path} is missing, though {main.name} lists it; download the checkpoint again")
    return paths


def file_names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir() if path.is_file()]
    except OSError as error:
        raise GorgonError(f"cannot list {folder}: {error.strerror}; check the path and its permissions") from error


def config_name(names: Collection[str]) -> str:
    converted = mlc.CONFIG_FILE in names and choose_weights(names) in (None, *mlc.INDEX_FILES)
    return mlc.CONFIG_FILE if converted else "config.json"


def choose_weights(names: Collection[str]) -> str | None:
    """Returns the name of the file that holds the weights or lists their shards, if there is one."""
    others = [name for name in names if re.fullmatch(r"[^/.][^/]*\.safetensors", name) and "-of-" not in name]
    others = [name for name in others if name not in _ADAPTER_WEIGHTS]
    only_other = others if len(others) == 1 else []
    candidates = (*_SAFETENSORS, *only_other, *_PICKLES, *mlc.INDEX_FILES)
    return next((name for name in candidates if name in names), None)


def listed_shards(main: Path) -> list[str]:
    """Returns the names of the shards that an index lists, or the file's own name if it is no index."""
    if main.suffix != ".json":
        return [main.name]
    from_mlc = main.name in mlc.INDEX_FILES
    key = "records" if from_mlc else "weight_map"
    suffix = ".bin" if from_mlc else main.suffixes[0]
    match read_json(main).get(key):
        case dict(weight_map) if key == "weight_map":
            listed = list(weight_map.values())
        case list(shards) if key == "records":
            listed = [shard.get("dataPath") if isinstance(shard, dict) else None for shard in shards]
        case _:
            listed = []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise GorgonError(f"{main} has no {key} from tensors to files; download it again")
    names = sorted(set(listed))
    for name in names:
        # Judged by name, not by resolving: the Hugging Face cache links every file out of its folder.
        if name.startswith("/") or ".." in PurePosixPath(name).parts or re.search(r"[\\:\x00-\x1f]", name):
            raise GorgonError(f"{main} points outside its folder, at {name!r}; get the checkpoint from a sound source")
        if not name.endswith(suffix):
            raise GorgonError(f"{main} lists {name!r}, which is not a {suffix} file; correct it or download it again")
    return names
