"""Matches every tensor of an adapter with its place in the base, and checks its shape."""

from functools import partial

import numpy as np

from gorgon.checkpoints.adapters.adapter import Adapter
from gorgon.checkpoints.adapters.merging import LowRank, MergedTensor
from gorgon.checkpoints.adapters.names import EMBEDDING, OUTPUT, STACKS, Place, Places, canonical, expert_name
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.derived import has_inputs_first
from gorgon.errors import GorgonError

_WRAPPED = ".base_layer"  # follows a module's name once for each of its later parameters that has a LoRA
_TOKENS = "trainable_tokens_delta"
_MAGNITUDES = "lora_magnitude_vector"
_BIAS = "lora_B.bias"


def plan_merge(base: Checkpoint, adapter: Adapter) -> dict[str, MergedTensor]:
    """Returns the merged model's tensors, by the base's names."""
    return _Planner(base, adapter).plan()


class _Planner:
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base = base
        self._adapter = adapter
        self._settings = adapter.settings
        self._tensors = {name: MergedTensor(base, name) for name in base.shapes}
        self._embedding = base.embedding_name or f"model.{EMBEDDING}"
        self._output = base.output_name or OUTPUT
        self._unused = {key for parts in adapter.modules.values() for key in parts.values()}
        # A tied model stores one of the two. Either may become a matrix of its own.
        if (stored := base.embedding_name or base.output_name) and base.config.get("tie_word_embeddings", True):
            for name in (self._embedding, self._output):
                self._tensors.setdefault(name, MergedTensor(base, stored))
        self._places = self._current_places()

    def plan(self) -> dict[str, MergedTensor]:
        self._replace_tensors()
        for module, parts in self._adapter.modules.items():
            if _TOKENS in parts:
                self._replace_tokens(module)
            elif module.replace(_WRAPPED, "").endswith(".experts"):
                self._update_stack(module)
            else:
                self._update_matrix(module)
        if self._unused:
            raise self._mismatch(f"{min(self._unused)!r} has no use under the options in its adapter_config.json")
        self._share_tokens()
        self._drop_needless_output()
        return self._tensors

    def _replace_tensors(self) -> None:
        replaced = {self._replace(name, key) for name, key in self._adapter.underlying.items()}
        for name, partner in ((self._embedding, self._output), (self._output, self._embedding)):
            if name in replaced and partner not in replaced and self._is_tied():
                self._tensors[partner] = MergedTensor(self._adapter, self._tensors[name].name)
        for name, key in self._adapter.copies.items():
            self._replace(name, key)
        sizes = {self._tensors[name].shape[0] for name in (self._embedding, self._output) if name in self._tensors}
        if len(sizes) > 1:
            raise self._mismatch(
                f"it leaves the embedding and the output layer with {min(sizes)} and {max(sizes)} tokens"
            )
        self._places = self._current_places()

    def _replace(self, name: str, key: str) -> str:
        place = self._find(name, key)
        shape = place.shape
        if place.name in (self._embedding, self._output):  # which may have been resized
            shape = (*self._adapter.shapes[key][:1], shape[1])
        self._check_shape(key, shape)
        if place.expert is not None:
            raise self._mismatch(f"{key!r} replaces one expert, and the base has its experts in a stack")
        self._tensors[place.name] = MergedTensor(self._adapter, key)
        return place.name

    def _replace_tokens(self, module: str) -> None:
        place = self._find(f"{module}.weight", self._adapter.modules[module][_TOKENS])
        tokens = self._settings.tokens_of(module)
        key = self._take(module, _TOKENS, (len(tokens), place.shape[-1]))
        if max(tokens, default=0) >= place.shape[0]:
            raise self._mismatch(f"it trains token {max(tokens)}, and {place.name!r} has only {place.shape[0]}")
        self._tensors[place.name].tokens = (tokens, partial(self._adapter.whole, key))

    def _share_tokens(self) -> None:
        """Gives a tied output layer the embedding's trained tokens, which peft saves only once."""
        embedding = self._tensors.get(self._embedding)
        output = self._tensors.get(self._output)
        if not (embedding and output and embedding.tokens):
            return
        is_copy = output.origin is self._adapter and output.name in self._adapter.copies.values()
        if not (output.tokens or is_copy) and self._is_tied():
            output.tokens = embedding.tokens

    def _drop_needless_output(self) -> None:
        """Presents a tied model that the adapter leaves alone as its base does."""
        pair = {name: self._tensors[name] for name in (self._embedding, self._output) if name in self._tensors}
        if not any(tensor.is_edited or tensor.origin is self._adapter for tensor in pair.values()):
            for name in pair.keys() - self._base.shapes.keys():
                del self._tensors[name]

    def _update_matrix(self, module: str) -> None:
        parts = self._adapter.modules[module]
        place = self._find(f"{module}.weight", min(parts.values()))
        if len(place.shape) != 2:
            raise self._mismatch(f"{module!r} is not a linear layer or an embedding, and only those can be merged")
        is_embedding = any(part.startswith("lora_embedding") for part in parts)
        outputs_last = is_embedding or has_inputs_first(self._base.config, place.name)
        outputs, inputs = place.shape[::-1] if outputs_last else place.shape
        # A router is a bare parameter, which peft's patterns know by its whole name.
        is_parameter = f".{module}.weight".endswith(tuple(f".{name}" for name in self._settings.target_parameters))
        target = f"{module}.weight" if is_parameter else module
        rank = self._settings.rank_of(target)
        scale = self._settings.scale_of(target)
        stem = "lora_embedding" if is_embedding else "lora"
        whole = self._adapter.whole
        a = partial(whole, self._take(module, f"{stem}_A", (rank, inputs)))
        b = partial(whole, self._take(module, f"{stem}_B", (outputs, rank)))
        magnitudes = partial(whole, self._take(module, _MAGNITUDES, (outputs,))) if self._settings.use_dora else None
        if outputs_last:
            self._add(place, LowRank(lambda: a().T, lambda: b().T, scale, magnitudes, outputs_last=True))
        else:
            self._add(place, LowRank(b, a, scale, magnitudes, first_row=place.first_row))
        if _BIAS in parts:
            key = self._take(module, _BIAS, (outputs,))
            self._tensors[self._find(f"{module}.bias", key).name].addend = lambda: whole(key) * np.float32(scale)

    def _update_stack(self, wrapper: str) -> None:
        """Plans a LoRA of target_parameters, whose factors hold those of all experts."""
        module = wrapper.replace(_WRAPPED, "")
        key = min(self._adapter.modules[wrapper].values())
        targets = tuple(f".{name}" for name in self._settings.target_parameters)
        outermost_first = [stack for stack in reversed(STACKS) if f".{module}.{stack}".endswith(targets)]
        if wrapper.count(_WRAPPED) >= len(outermost_first):
            raise self._mismatch(f"{key!r} belongs to none of its target_parameters")
        stack = outermost_first[wrapper.count(_WRAPPED)]
        parts = STACKS[stack]
        rows, inputs = self._find(expert_name(module, 0, parts[0]), key).shape
        outputs = rows * len(parts)
        count = self._places.count_experts(module)
        rank = self._settings.rank_of(f"{module}.{stack}")
        scale = self._settings.scale_of(f"{module}.{stack}")
        # Earlier releases of peft exchange the two, and so do all for a transposed stack. Only a square leaves a doubt.
        by_output = self._settings.experts_by_output and not has_inputs_first(self._base.config, f".{module}.{stack}")
        if outputs != inputs:
            by_output = self._adapter.shapes[key][-1:] != (outputs,)
        a = self._take(wrapper, "lora_A", (count * rank, inputs if by_output else outputs))
        b = self._take(wrapper, "lora_B", (outputs if by_output else inputs, count * rank))

        def factors(expert: int) -> tuple[np.ndarray, np.ndarray]:
            of_a = self._adapter.whole(a)[expert * rank : (expert + 1) * rank]
            of_b = self._adapter.whole(b)[:, expert::count]
            return (of_b, of_a) if by_output else (of_a.T, of_b.T)

        def update(expert: int, start: int, first_row: int) -> LowRank:
            return LowRank(
                lambda: factors(expert)[0][start : start + rows], lambda: factors(expert)[1], scale, first_row=first_row
            )

        for expert in range(count):
            for index, part in enumerate(parts):
                place = self._find(expert_name(module, expert, part), key)
                self._add(place, update(expert, index * rows, place.first_row))

    def _add(self, place: Place, update: LowRank) -> None:
        self._tensors[place.name].updates.setdefault(place.expert, []).append(update)

    def _is_tied(self) -> bool:
        base = self._base
        if not base.config.get("tie_word_embeddings", True):
            return False
        return not (base.embedding_name and base.output_name and base.differ(self._embedding, self._output))

    def _current_places(self) -> Places:
        return Places({name: tensor.shape for name, tensor in self._tensors.items()})

    def _find(self, name: str, key: str) -> Place:
        place = self._places.find(name)
        if place is None:
            raise self._mismatch(f"{key!r} is for {canonical(name)!r}, which that model lacks")
        return place

    def _take(self, module: str, part: str, shape: tuple[int, ...]) -> str:
        key = self._adapter.modules[module].get(part)
        if key is None:
            raise self._mismatch(f"it has no {part} for {module!r}")
        self._check_shape(key, shape)
        self._unused.discard(key)
        return key

    def _check_shape(self, key: str, shape: tuple[int, ...]) -> None:
        found = self._adapter.shapes[key]
        if found != shape:
            raise self._mismatch(f"{key!r} has the shape {list(found)}, where {list(shape)} is needed")

    def _mismatch(self, reason: str) -> GorgonError:
        trained_on = self._adapter.config.get("base_model_name_or_path")
        named = f" ({trained_on})" if trained_on else ""
        return GorgonError(
            f"{self._adapter.path} does not fit {self._base.name}: {reason}; "
            f"check that the adapter is whole, and give the model that it was trained on{named}"
        )
