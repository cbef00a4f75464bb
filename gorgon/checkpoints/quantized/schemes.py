"""Reads how a checkpoint is quantised from its config, and refuses what cannot run before any weights are fetched."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gorgon.checkpoints.checkpoint import text_config
from gorgon.checkpoints.hub.folders import QUANTIZATION_FILES
from gorgon.errors import GorgonError
from gorgon.support.files import one_line, read_json

# The second is compressed-tensors' older name, and the third is MLX's.
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")

MX_GROUP = 32  # inputs that share an exponent in the microscaling formats
_GPTQ_BITS = (2, 3, 4, 8)
_FLOAT_BITS = (4, 8)
_FP8_BLOCK = (128, 128)  # transformers' default
_COMPRESSED_FORMATS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
)
_STRATEGIES = (None, "tensor", "channel", "group", "block", "tensor_group")


@dataclass(frozen=True)
class Scheme:
    """What a config says that the tensors do not."""

    label: str
    layout: Literal["awq-gemm", "awq-gemv", "gptq-v1", "gptq-v2", "scaled"]
    bits: tuple[int, ...] = ()  # the widths of its integers
    group_sizes: tuple[int, ...] = ()  # how many inputs may share a scale, besides one and all
    row_blocks: tuple[int, ...] = ()  # likewise for outputs
    asymmetric: bool = False  # every matrix has zero points
    unpacked: bool = False  # the weights were saved as floats, beside their scales
    ignored: tuple[str, ...] = ()  # what else it quantises


class _Unsupported(Exception):
    """Names the feature of a scheme that Gorgon cannot run."""


def is_quantized(folder: Path, config: dict[str, Any]) -> bool:
    return _settings_in(config) is not None or any((folder / name).is_file() for name in QUANTIZATION_FILES)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def read_scheme(name: str, folder: Path, config: dict[str, Any]) -> Scheme:
    settings = _settings_in(config)
    source = "config.json"
    if settings is None:
        source = next((file for file in QUANTIZATION_FILES if (folder / file).is_file()), QUANTIZATION_FILES[0])
        settings = read_json(folder / source)
        settings.setdefault("quant_method", "awq" if "w_bit" in settings else "gptq")
    try:
        method = str(settings.get("quant_method") or _unnamed_method(settings, config)).lower()
        if method not in _METHODS:
            raise _Unsupported(repr(method))
        return _METHODS[method](settings)
    except _Unsupported as error:
        raise GorgonError(
            f"{name} is quantised with {one_line(error)}, which Gorgon cannot run; "
            "use its original, GGUF, AWQ, GPTQ or FP8 checkpoint"
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise GorgonError(
            f"{folder / source} has malformed quantisation settings ({one_line(error)}); "
            "correct it or download it again"
        ) from error


def _settings_in(config: dict[str, Any]) -> Any:
    places = [place for place in (config, text_config(config)) if isinstance(place, dict)]
    return next((place[key] for place in places for key in _CONFIG_KEYS if place.get(key)), None)


def _unnamed_method(settings: dict[str, Any], config: dict[str, Any]) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    if "desc_act" in settings:
        return "gptq"
    raise _Unsupported("MLX" if config.get("quantization") else "a method that its config does not name")


def _first(settings: dict[str, Any], *keys: str, default: Any) -> Any:
    """Returns the value of a setting that has had several names."""
    return next((settings[key] for key in keys if settings.get(key) is not None), default)


def _sizes(*values: Any) -> tuple[int, ...]:
    """Leaves out the values that stand for a whole row: null, 0 and -1."""
    if any(value is not None and type(value) is not int for value in values):
        raise ValueError(f"the group sizes {list(values)} are not all integers")
    return tuple(dict.fromkeys(value for value in values if value and value > 0))


def _awq(settings: dict[str, Any]) -> Scheme:
    version = _first(settings, "version", "checkpoint_format", "format", default="gemm").lower()
    if settings.get("backend") == "llm-awq":
        version = "llm-awq"
    if version not in ("gemm", "gemv"):
        raise _Unsupported(f"AWQ in the {version!r} layout")
    if (bits := _first(settings, "bits", "w_bit", default=4)) != 4:
        raise _Unsupported(f"AWQ of {bits!r} bits")
    group_sizes = _sizes(_first(settings, "group_size", "q_group_size", default=128))
    layout: Literal["awq-gemm", "awq-gemv"] = "awq-gemm" if version == "gemm" else "awq-gemv"
    return Scheme("awq", layout, (bits,), group_sizes, asymmetric=bool(settings.get("zero_point", True)))


def _gptq(settings: dict[str, Any]) -> Scheme:
    format = _first(settings, "checkpoint_format", "format", default="gptq").lower()
    if settings.get("is_marlin_format"):
        format = "marlin"
    if format not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"GPTQ in the {format!r} layout")
    if settings.get("rotation"):
        raise _Unsupported(f"GPTQ with a {settings['rotation']!r} rotation")
    # GPTQModel's `dynamic` gives some modules other settings. Their tensors' shapes tell which.
    variants = [settings, *(settings | (rule or {}) for rule in (settings.get("dynamic") or {}).values())]
    bits = tuple(dict.fromkeys(_first(variant, "bits", "wbits", default=4) for variant in variants))
    for width in bits:
        if type(width) is not int or width not in _GPTQ_BITS:
            raise _Unsupported(f"GPTQ of {width!r} bits")
    group_sizes = _sizes(*(variant.get("group_size", -1) for variant in variants))
    return Scheme("gptq", "gptq-v1" if format == "gptq" else "gptq-v2", bits, group_sizes, asymmetric=True)


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _Unsupported(f"compressed-tensors' sparse format {sparsity!r}")
    if settings.get("transform_config"):
        raise _Unsupported("compressed-tensors' transforms (the rotations of transform_config)")
    # A group may also be a preset's name with a list of targets, which no saved model has.
    groups = list((settings.get("config_groups") or {}).values())
    formats = {place["format"] for place in (settings, *groups) if place.get("format")}
    if unknown := sorted(formats.difference(_COMPRESSED_FORMATS)):
        raise _Unsupported(f"compressed-tensors' format {unknown[0]!r}")
    weights = [{"type": "int", "num_bits": 8, **group["weights"]} for group in groups if group.get("weights")]
    for each in weights:
        _check_compressed_weights(each)
    blocks = [_block_shape(each["block_structure"]) for each in weights if each.get("block_structure")]
    quantizes_activations = any(group.get("input_activations") or group.get("output_activations") for group in groups)
    return Scheme(
        label="+".join(sorted({_compressed_label(each) for each in weights})) or "compressed-tensors",
        layout="scaled",
        bits=tuple(sorted({each["num_bits"] for each in weights if each["type"] == "int"})),
        group_sizes=_sizes(*(each.get("group_size") for each in weights), *(columns for _, columns in blocks)),
        row_blocks=_sizes(*(rows for rows, _ in blocks)),
        asymmetric=bool(weights) and not any(each.get("symmetric", True) for each in weights),
        unpacked=formats <= {"dense"} or settings.get("quantization_status", "compressed") != "compressed",
        ignored=("activations",) * quantizes_activations + ("the K/V cache",) * bool(settings.get("kv_cache_scheme")),
    )


def _check_compressed_weights(weights: dict[str, Any]) -> None:
    kind = weights["type"]
    bits = weights["num_bits"]
    widths = {"int": range(2, 9), "float": _FLOAT_BITS}.get(kind, ())
    if type(bits) is not int or bits not in widths:
        raise _Unsupported(f"compressed-tensors' weights of type {kind!r} and {bits!r} bits")
    if kind == "float" and not weights.get("symmetric", True):
        raise _Unsupported("compressed-tensors' floats with zero points")
    if weights.get("strategy") not in _STRATEGIES:
        raise _Unsupported(f"compressed-tensors' strategy {weights['strategy']!r}")


def _compressed_label(weights: dict[str, Any]) -> str:
    if weights["type"] == "int":
        return f"int{weights['num_bits']}"
    if weights["num_bits"] == 8:
        return "fp8"
    return "mxfp4" if weights.get("group_size") == MX_GROUP else "nvfp4"


def _block_shape(value: Any) -> tuple[int, int]:
    rows, columns = map(int, value.split("x")) if isinstance(value, str) else value
    return rows, columns


def _fp8(settings: dict[str, Any]) -> Scheme:
    if (experts := settings.get("expert_dtype") or "fp8") != "fp8":
        raise _Unsupported(f"FP8 with {experts!r} experts")
    rows, columns = _block_shape(settings.get("weight_block_size") or _FP8_BLOCK)
    ignored = ("activations",) + ("the K/V cache",) * bool(settings.get("kv_cache_scheme"))
    return Scheme("fp8", "scaled", group_sizes=_sizes(columns), row_blocks=_sizes(rows), ignored=ignored)


def _mxfp4(settings: dict[str, Any]) -> Scheme:
    return Scheme("mxfp4", "scaled", group_sizes=(MX_GROUP,))


_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
}
