"""A library's encoder on a GPU. It has a stream, code and memory of its own, so loading it disturbs no step."""

from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.manifest import ENCODE, ENCODED, SIZES, EncoderInfo
from gorgon.runtime.backends.base import LoadedEncoder
from gorgon.runtime.backends.cuda.driver import CudaError, GpuContext
from gorgon.runtime.backends.cuda.graphs import NodeChain
from gorgon.runtime.backends.cuda.kernels import LoadedKernels, call_arguments
from gorgon.runtime.backends.cuda.stream import CudaStream
from gorgon.runtime.scheduling.memory import megabytes
from gorgon.runtime.tensors import checked_weight, map_weights, tensor_bytes

_SIZE_TYPE = np.dtype(np.int32)


class CudaEncoder(LoadedEncoder):
    def __init__(self, gpu: GpuContext, encoder: EncoderInfo, library: Path, variant: str, weights: Path) -> None:
        self._gpu = gpu
        self._width = encoder.width
        with gpu.current():
            self._stream = CudaStream(gpu)
            try:
                self._kernels = LoadedKernels(self._stream, library, variant, of_encoder=True)
                self._addresses = self._allocate(encoder, map_weights([weights]))
                self._stream.wait()
            except BaseException as error:
                self._stream.close()
                if isinstance(error, CudaError) and error.out_of_memory:
                    raise GorgonError(
                        f"{gpu.name} has no room for the {megabytes(sum(map(tensor_bytes, encoder.tensors)))} MB of "
                        "the model's encoder; lower max_memory, or stop what else uses the GPU"
                    ) from error
                raise
        calls = self._kernels.plan["entries"][ENCODE]["calls"]
        self._calls = [(call, call_arguments(call, self._addresses)) for call in calls]

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
        buckets = self._kernels.plan["buckets"]
        bucket = {size: bounds[bisect_left(bounds, sizes[size])] for size, bounds in buckets.items()}

        def fill(chain: NodeChain) -> None:
            for call, arguments in self._calls:
                self._kernels.add_call(chain, call, bucket, arguments, overlap=True)

        result = np.empty((sizes["outputs"], self._width), np.float32)
        with self._gpu.current():
            self._stream.upload(self._addresses[SIZES[0]], np.array(list(sizes.values()), _SIZE_TYPE))
            for name, rows in inputs.items():
                self._stream.upload(self._addresses[name], rows)
            self._stream.launch(self._stream.graphs.get(tuple(bucket.values()), fill))
            self._stream.download(result, self._addresses[ENCODED])
        return result

    def close(self) -> None:
        with self._gpu.current():
            self._stream.close()

    def _allocate(self, encoder: EncoderInfo, weights: Mapping[str, np.ndarray]) -> dict[str, int]:
        """Returns the address of each tensor, and of each of the call's sizes."""
        sizes = self._stream.allocate(len(SIZES) * _SIZE_TYPE.itemsize)
        addresses = {size: sizes + index * _SIZE_TYPE.itemsize for index, size in enumerate(SIZES)}
        for spec in encoder.tensors:
            addresses[spec.name] = self._stream.allocate(tensor_bytes(spec), zeroed=spec.role != "weight")
            if spec.role == "weight":
                self._stream.upload(addresses[spec.name], checked_weight(spec, weights))
        return addresses
