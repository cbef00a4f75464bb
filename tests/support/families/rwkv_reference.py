"""Random RWKV weights under BlinkDL's names, and the `rwkv` package's model of them behind transformers' interface."""

import functools
import importlib.util
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import PreTrainedConfig

PACKAGE_EPSILONS = (1e-5, 64e-5)  # of its LayerNorms and its heads' norm


def vocabulary_file():
    return Path(importlib.util.find_spec("rwkv").origin).with_name("rwkv_vocab_v20230424.txt")


def random_weights(version, vocabulary, hidden, width, layers, heads, ranks):
    """`ranks` are those of the mixes and the decay in RWKV-6, and those of w, a, v and g in RWKV-7."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape, scale):
        return torch.randn(*shape, generator=generator) * scale

    def linear(outputs, inputs):
        return noise(outputs, inputs, scale=1.5 / inputs**0.5)

    def norm(name):
        return {f"{name}.weight": 1 + noise(hidden, scale=0.2), f"{name}.bias": noise(hidden, scale=0.2)}

    def shares(prefix, names):
        return {prefix + name: torch.rand(1, 1, hidden, generator=generator) for name in names}

    def layer():
        spread = torch.linspace(-6, 1, hidden)[torch.randperm(hidden, generator=generator)]  # some outlast a chunk
        square = ["att.receptance", "att.key", "att.value", "att.output"]
        own = norm("ln1") | norm("ln2") | norm("att.ln_x")
        own |= {"ffn.key.weight": linear(width, hidden), "ffn.value.weight": linear(hidden, width)}
        if version == 6:
            square += ["att.gate", "ffn.receptance"]
            own |= shares("att.time_maa_", "xwkvrg") | shares("ffn.time_maa_", "kr")
            own["att.time_maa_w1"] = linear(5 * ranks[0], hidden).T
            own["att.time_maa_w2"] = noise(5, ranks[0], hidden, scale=0.3 / ranks[0] ** 0.5)
            own["att.time_decay"] = spread.view(1, 1, -1)
            own["att.time_decay_w1"] = linear(ranks[1], hidden).T
            own["att.time_decay_w2"] = linear(hidden, ranks[1]).T
            own["att.time_faaaa"] = noise(heads, hidden // heads, scale=1)
        else:
            own |= shares("att.x_", "rwkvag") | shares("ffn.x_", "k") | shares("att.", ["k_k", "k_a"])
            for name, rank in zip("wavg", ranks, strict=True):
                own |= {f"att.{name}1": linear(rank, hidden).T, f"att.{name}2": linear(hidden, rank).T}
            own |= {f"att.{name}0": noise(1, 1, hidden, scale=1) for name in "av"}
            own["att.w0"] = spread.view(1, 1, -1)
            own["att.r_k"] = noise(heads, hidden // heads, scale=0.2)
        return own | {f"{name}.weight": linear(hidden, hidden) for name in square}

    weights = {"emb.weight": linear(vocabulary, hidden), "head.weight": linear(vocabulary, hidden)}
    weights |= norm("blocks.0.ln0") | norm("ln_out")
    weights |= {f"blocks.{index}.{name}": each for index in range(layers) for name, each in layer().items()}
    return {name: each.contiguous() for name, each in weights.items()}


class Reference(torch.nn.Module):
    """Its `layers` and its output layer do nothing, but hooks on them see what the package's own were given."""

    config = PreTrainedConfig()
    device = torch.device("cpu")

    def __init__(self, version, weights, epsilons=PACKAGE_EPSILONS):
        super().__init__()
        self.version = version
        self._epsilons = epsilons
        self._names = list(weights)
        self._values = torch.nn.ParameterList(weights.values())
        self.layers = torch.nn.ModuleList(torch.nn.Identity() for name in weights if name.endswith("ln1.weight"))
        self.head = torch.nn.Identity()

    @property
    def weights(self):
        return {name: value.detach().clone() for name, value in zip(self._names, self._values, strict=True)}

    def get_output_embeddings(self):
        return self.head

    def to(self, device):
        """The package runs on the CPU, wherever a test would like it."""
        return self

    def forward(self, input_ids, **options):
        [tokens] = input_ids.tolist()
        model = self._model
        with self._norms() as seen:
            logits, _ = model.forward(tokens, None, full_output=True)
        for layer, (stream, _) in zip(self.layers, seen[:-1:2], strict=True):
            layer(stream[None])
        self.head(seen[-1][1][None])
        return SimpleNamespace(logits=logits.view(1, len(tokens), -1))

    @functools.cached_property
    def _model(self):
        with self._norms(), mock.patch("torch.load", return_value=self.weights), mock.patch("gc.collect"):
            return _package(self.version).RWKV("weights", "cpu fp32")

    @contextmanager
    def _norms(self):
        """Gives the package's norms this model's epsilons, and collects each LayerNorm's input and output."""
        seen = []

        def watched(x, *arguments, **options):
            seen.append((x, torch.layer_norm(x, *arguments, **options, eps=self._epsilons[0])))
            return seen[-1][1]

        def by_head(*arguments, eps, **options):
            assert eps == PACKAGE_EPSILONS[1]
            return torch.group_norm(*arguments, **options, eps=self._epsilons[1])

        with mock.patch.multiple(torch.nn.functional, layer_norm=watched, group_norm=by_head):
            yield seen


@functools.cache
def _package(version):
    """Imports `rwkv.model`, which picks its version from the environment, without TorchScript or its TF32 settings."""
    spec = importlib.util.find_spec("rwkv.model")
    module = importlib.util.module_from_spec(spec)
    with (
        mock.patch.dict(os.environ, RWKV_V7_ON=str(int(version == 7)), RWKV_CUDA_ON="0", RWKV_JIT_ON="0"),
        mock.patch.multiple(torch.jit, ScriptModule=torch.nn.Module, script=_as_it_is, script_method=_as_it_is),
        mock.patch("torch.backends"),
    ):
        spec.loader.exec_module(module)
    module.os = SimpleNamespace(environ={"RWKV_CUDA_ON": "0", "RWKV_JIT_ON": "0"})  # it reads these as it runs
    return module


def _as_it_is(function):
    return function
