"""Libraries with several variants, and for other platforms."""

import ctypes
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tvm

from gorgon import Engine, GorgonError
from gorgon.cli.compile import compile_bundle
from gorgon.compiler.backends.cpu import platforms
from gorgon.compiler.backends.cpu.codegen import llvm_source, write_object
from gorgon.compiler.backends.cpu.platforms import HOST, PLATFORMS
from gorgon.compiler.backends.cpu.toolchain import find_linker
from gorgon.compiler.request import LibraryRequest
from gorgon.compiler.worker import compile_library
from gorgon.evaluation.agreement import Agreement
from gorgon.formats.backends import Target
from gorgon.formats.manifest import LIBRARY_FILE, MANIFEST_FILE, Manifest
from gorgon.support import host
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.expressions import cast
from tests.support import tiny
from tests.tir_kernels.cpu import emulator

TOKENS = tiny.prompt(70)  # more than a page
CONFIG = {**tiny.CONFIG, "num_hidden_layers": 2, "model_type": "llama"}
CROSS = [platform for platform in PLATFORMS.values() if platform is not HOST]

# As docs/targets.md lists them.
POOL = {"gorgon_pool_expect", "gorgon_pool_mark", "__TVMBackendParallelLaunch"}
C_LIBRARY = {"memcpy", "memmove", "memset"}
APPLE = {"bzero", "__bzero", "memset_pattern16"}
APPLE_X86 = {"__extendhfsf2", "__truncsfhf2"}
WINDOWS = {"__chkstk", "_fltused"}


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return subprocess.check_output([name, *arguments], text=True)


def check_object(path, platform, entries, needed=POOL):
    def symbols(which):
        names = tool("llvm-nm", "--extern-only", "--just-symbol-name", which, path).split()
        # COFF shares equal constants between objects by name.
        constants = ("__real@", "__xmm@", "__ymm@", "__zmm@")
        return {name.removeprefix("_" * platform.apple) for name in names if not name.startswith(constants)}

    allowed = POOL | C_LIBRARY
    if platform.apple:
        allowed |= APPLE | (APPLE_X86 if platform.architecture == "x86_64" else set())
    elif platform.system == "windows":
        allowed |= WINDOWS
    assert symbols("--defined-only") == set(entries)
    assert needed <= symbols("--undefined-only") <= allowed

    header = tool("llvm-readobj", "--file-header", *["--macho-version-min"] * platform.apple, path)
    kind = "Mach-O" if platform.apple else "COFF" if platform.system == "windows" else "elf64"
    assert f"Format: {kind}" in header and f"Arch: {platform.architecture}\n" in header
    if platform.apple:
        assert f"Platform: {platform.system.replace('-', '')}\n" in header.replace("macCatalyst", "maccatalyst")


def check_library(folder, request):
    platform, manifest = PLATFORMS[request.target.platform], Manifest.read(folder)
    assert (manifest.platform, [variant.isa for variant in manifest.variants]) == (
        platform.name,
        [*request.target.variants],
    )
    for isa in request.target.variants:
        entries = [f"{request.symbol_prefix}_{isa}_{entry}" for entry in manifest.entries]
        check_object(folder / platform.object_file(isa), platform, entries)
    return manifest


@pytest.fixture(scope="module")
def demanding_module():
    """What makes LLVM call for help: float16, a large stack, a copy, a parallel loop and a call that is not inlined."""
    k = CpuBuilder("probe")
    rows = k.scalar("rows")
    x, halves = k.tensor("x", "float32", (rows, 4096)), k.tensor("halves", "float16", (rows,))
    with k.parallel(rows) as row:
        staged = k.scratch("float32", 4096)
        with k.loop(rows) as index:
            staged[index] = x[row, index]
        x[row, 0] = cast(halves[row], "float32")
        halves[row] = cast(staged[row], "float16")
    kernel, name = k.finish().function, tvm.ir.GlobalVar("probe")
    entry = CpuBuilder("entry")
    size, pointers = entry.scalar("rows"), entry.tensor("pointers", "uint64", (2,))
    for _ in range(2):
        arguments = [tvm.tirx.reinterpret(p.ty, pointers[index]) for index, p in enumerate(kernel.params[1:])]
        entry.evaluate(tvm.ir.Call(name, [cast(size, "int64"), *arguments], ret_ty="int32"))
    return tvm.IRModule({name: kernel, "entry": entry.finish().function.with_attr("global_symbol", "entry")})


@pytest.mark.parametrize("platform", CROSS, ids=lambda platform: platform.name)
def test_objects_have_the_format_and_only_the_documented_symbols(demanding_module, platform, tmp_path):
    for isa in platform.isas:
        write_object(llvm_source(demanding_module, platform, isa), path := tmp_path / platform.object_file(isa))
        check_object(path, platform, ["entry"], POOL - {"gorgon_pool_mark"})  # a bare kernel is not marked


def test_two_models_for_a_phone_need_no_tools_and_link_together(tmp_path, monkeypatch):
    phone = Target("cpu", ("neon",), "android-arm64")
    first = LibraryRequest(CONFIG, "q4", phone, max_rows=64, context=128, symbol_prefix="a")
    objects = []
    for request in (first, replace(first, symbol_prefix="b", quantization="f16")):
        (folder := tmp_path / request.symbol_prefix).mkdir()
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            compile_library(request, folder, lambda done: None)
        limits = check_library(folder, request).limits
        assert (limits.rows, limits.context) == (64, 128)
        assert {path.name for path in folder.iterdir()} == {MANIFEST_FILE, "model_neon.o"}
        objects.append(folder / "model_neon.o")
    tool("ld.lld", "-shared", "-z", "text", "--fatal-warnings", *objects, "-o", tmp_path / "app.so")


@pytest.mark.slow
@pytest.mark.parametrize("platform", CROSS, ids=lambda platform: platform.name)
def test_a_whole_model_for_each_platform(platform, tmp_path):
    request = LibraryRequest(CONFIG, "q4", platform.target, keep_objects=True)
    compile_library(request, tmp_path, lambda done: None)
    check_library(tmp_path, request)
    assert (tmp_path / LIBRARY_FILE).exists() == platform.linked


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(num_hidden_layers=2)


@pytest.fixture(scope="module")
def compile_for(model, tmp_path_factory):
    checkpoint = tiny.save(model, tmp_path_factory.mktemp("checkpoint"))

    def compile_for(target):
        compile_bundle(str(checkpoint), bundle := tmp_path_factory.mktemp("bundle"), target, speculation="off")
        return bundle

    return compile_for


@pytest.fixture(scope="module")
def x86_bundle(compile_for):
    if (HOST.system, HOST.architecture) != ("linux", "x86_64"):
        pytest.skip("needs Linux on x86-64")
    with pytest.MonkeyPatch.context() as patch:  # each variant takes seconds to compile
        patch.setattr(platforms.Platform, "isas", tuple(host.runnable_isas()))
        return compile_for("linux-x86_64")


@pytest.fixture(scope="module")
def arm_bundle(compile_for):
    return compile_for(emulator.require_tools().name)


def test_the_variants_of_one_library_agree(x86_bundle, model, monkeypatch):
    logits = []
    for isa in host.runnable_isas():
        monkeypatch.setenv("GORGON_ISA", isa)
        with Engine(x86_bundle, speculation="off") as engine:
            assert engine.internals.library.isa == isa
            logits.append(engine.logits(TOKENS))
        assert Agreement.between(logits[-1], logits[0]).relative_l2 < 0.02
    assert Agreement.between(logits[0], tiny.reference_logits(model, TOKENS)).relative_l2 < 0.06


def emulate(library, bundle, isa, cpu):
    """Sends the calls of a loaded x86 library to a variant of an aarch64 one."""
    manifest, machine = Manifest.read(bundle), emulator.Emulator(bundle / LIBRARY_FILE, cpu)
    machine.set_threads(2)
    *shared, arena = manifest.tensors
    tensors = [*(library[spec.name] for spec in shared), np.zeros(arena.shape, arena.dtype)]

    def call(entry, sequences, level=0):
        sizes = np.int32([sequences, library["row_count"][0], library["output_count"][0], level])
        assert machine.call_entry(manifest.symbol(isa, entry), tensors, sizes) == 0

    library.call = call


def small_engine(bundle, **options):
    return Engine(bundle, context_window_size=128, max_memory=8 * 2**20, threads=1, **options)


@pytest.mark.parametrize(("isa", "cpu"), emulator.OLDEST_CPU.items())
def test_each_arm_variant_runs_a_model_on_its_oldest_cpu(x86_bundle, arm_bundle, isa, cpu):
    prompt, options = TOKENS[:6] * 3, {"max_tokens": 6, "temperature": 0.3, "top_p": 0.9, "seed": 1}
    with small_engine(x86_bundle, speculation="off") as engine:
        expected = engine.logits(TOKENS)
        emulate(engine.internals.library, arm_bundle, isa, cpu)
        assert Agreement.between(engine.logits(TOKENS), expected).relative_l2 < 0.02
        answer = engine.generate(prompt, **options).token_ids
    with small_engine(x86_bundle, speculation="lookup", draft_rows=5) as engine:
        emulate(engine.internals.library, arm_bundle, isa, cpu)
        assert engine.generate(prompt, **options).token_ids == answer


def test_the_emulated_cpu_refuses_a_newer_variant(x86_bundle, arm_bundle):
    with small_engine(x86_bundle, speculation="off") as engine:
        emulate(engine.internals.library, arm_bundle, "dotprod", "cortex-a53")
        with pytest.raises(Exception, match="status -4"):  # SIGILL
            engine.logits(TOKENS)


@pytest.mark.skipif(HOST.architecture == "aarch64", reason="needs another architecture")
def test_a_bundle_for_another_architecture_is_refused(arm_bundle):
    with pytest.raises(GorgonError, match=r"cannot load .*model\.so"):
        Engine(arm_bundle)


@pytest.mark.parametrize(("isa", "cpu"), emulator.OLDEST_CPU.items())
def test_linux_on_arm_picks_the_best_variant(arm_bundle, isa, cpu, monkeypatch):
    machine = emulator.Emulator(arm_bundle / LIBRARY_FILE, cpu)
    libc = SimpleNamespace(getauxval=lambda word: machine.call("getauxval", [word]))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
    assert host.default_isa() == isa


@pytest.mark.parametrize(("keys", "isa"), [(["DotProd"], "dotprod"), (["DotProd", "I8MM"], "i8mm")])
def test_macos_on_arm_picks_the_best_variant(keys, isa, monkeypatch):
    def sysctlbyname(key, value, *rest):
        value._obj.value = key.decode().removeprefix("hw.optional.arm.FEAT_") in keys

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(host.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(host.sys, "platform", "darwin")
    assert host.default_isa() == isa
    assert platforms.host_platform() == replace(PLATFORMS["macos-arm64"], name="host")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": Target("cpu", ("neon",), "beos")}, "no platform 'beos'; give one of host"),
        ({"target": Target("cpu", ("avx2",), "ios-arm64")}, "has the instruction sets i8mm, dotprod, neon"),
        ({"target": Target("cpu", (), "ios-arm64")}, "not none"),
        ({"symbol_prefix": "my-model"}, "not a C identifier"),
    ],
)
def test_bad_requests_are_named(change, message):
    with pytest.raises(GorgonError, match=message):
        replace(LibraryRequest(CONFIG, "q8", Target("cpu", ("neon",), "ios-arm64")), **change)


def test_a_missing_cross_compiler_is_named_before_the_model_is_opened(tmp_path, monkeypatch):
    other = "aarch64" if HOST.architecture == "x86_64" else "x86_64"
    monkeypatch.setenv(f"GORGON_CC_{other.upper()}", "no-such-cc --flag")
    with pytest.raises(GorgonError, match=f"no-such-cc is not on PATH; install gcc-.*-linux-gnu.*_{other.upper()}"):
        compile_bundle(str(tmp_path / "no model"), tmp_path / "bundle", f"linux-{other}")


def test_zig_stands_in_for_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(GorgonError, match=r"install gcc or clang.*pip install ziglang"):
        find_linker(HOST)
    monkeypatch.setitem(sys.modules, "ziglang", SimpleNamespace(__spec__=True))
    assert find_linker(HOST)[-3:] == ["ziglang", "cc", "-mcpu=baseline"]
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(GorgonError, match="no-such-cc is not on PATH"):
        find_linker(HOST)
