"""Views a caller's tensors as numpy arrays, without copying, and checks them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import tvm_ffi

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

Tensor: TypeAlias = Any  # a numpy array, or anything else with `__dlpack__`

_FLOATS = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16)))
_INTEGERS = tuple(map(np.dtype, (np.int32, np.int64)))
_CPU_DEVICES = (1, 3)  # DLPack's kDLCPU, and pinned memory


def floats(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> np.ndarray:
    """Views a tensor of floats, which must have one of the `shapes` if any are given."""
    return _checked(name, _view(name, tensor), _FLOATS, shapes)


def integers(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> np.ndarray:
    return _checked(name, _view(name, tensor), _INTEGERS, shapes).astype(np.int64)


def check_rank(name: str, array: np.ndarray, *forms: str) -> None:
    """Checks that the array has the rank of one of the `forms`, each of which is like "batch, dim"."""
    if array.ndim not in [form.count(",") + 1 for form in forms] or not all(array.shape[1:]):
        wanted = " or ".join(f"[{form}]" for form in forms)
        raise GorgonError(f"{name} has shape {list(array.shape)}; give {wanted}, with no empty axis after the first")


def check_writable(name: str, array: np.ndarray) -> None:
    if not array.flags.writeable:
        raise GorgonError(f"{name} is read-only, but the operator writes to it; give a writable tensor")
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and array.size and stride < extent:
            raise GorgonError(f"the elements of {name} overlap in memory; give a tensor that is not an expanded view")
        extent += stride * (size - 1)


def empty_like(tensor: Tensor, array: np.ndarray) -> Tensor:
    """Returns an empty torch tensor for a torch tensor, and otherwise an empty numpy array."""
    return tensor.new_empty(array.shape) if hasattr(tensor, "new_empty") else np.empty(array.shape, array.dtype)


def _checked(
    name: str, array: np.ndarray, dtypes: tuple[np.dtype, ...], shapes: tuple[tuple[int, ...], ...]
) -> np.ndarray:
    if array.dtype not in dtypes:
        raise GorgonError(f"{name} has dtype {array.dtype}; give {' or '.join(map(str, dtypes))}")
    if shapes and array.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise GorgonError(f"{name} has shape {list(array.shape)}; to match the other arguments, give {wanted}")
    return array


def _view(name: str, tensor: Tensor) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if not hasattr(tensor, "__dlpack__"):
        raise GorgonError(f"{name} is a {type(tensor).__name__}; give a numpy array or another DLPack tensor")
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()  # a module's parameters, which DLPack refuses otherwise
    try:
        if tensor.__dlpack_device__()[0] not in _CPU_DEVICES:
            raise GorgonError(f"{name} is not in the CPU's memory; move it there")
        if str(getattr(tensor, "dtype", "")).endswith("bfloat16"):  # which numpy cannot import
            return np.asarray(_Words(tvm_ffi.from_dlpack(tensor))).view(ml_dtypes.bfloat16)
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise GorgonError(f"cannot read {name} through DLPack: {one_line(error)}; give a dense CPU tensor") from error


class _Words:
    """Shows a tensor of 16-bit elements to numpy, and keeps it alive."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(np.uint16).str,
            "shape": tuple(tensor.shape),
            "strides": tuple(2 * stride for stride in tensor.strides),
            "data": (tensor.data_ptr(), False),
        }


def output_of(out: Tensor | None, model: Tensor, viewed: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Returns the tensor to return, and a view of it."""
    out = empty_like(model, viewed) if out is None else out
    result = floats("out", out, viewed.shape)
    check_writable("out", result)
    return out, result
