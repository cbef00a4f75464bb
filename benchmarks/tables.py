"""Measures the CPU's figures, and rewrites their tables and the chart in docs/benchmarks.md."""

import argparse
import ctypes
import multiprocessing
import pkgutil
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.alternating import VERSUS
from benchmarks.page import PAGE, write_table
from benchmarks.settings import LARGE_MODEL, Settings
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.compiler.backends.cpu.platforms import HOST
from gorgon.compiler.backends.cpu.toolchain import link
from gorgon.runtime.backends.cpu.library import default_threads
from gorgon.support.host import default_isa

# Each is a function that takes the settings and yields tables. The headline figures come first.
SECTIONS = {
    "speed": "versus_llama_cpp:speed",
    "steps": "versus_llama_cpp:steps",
    "gguf": "gguf_files:speed",
    "gguf-quality": "gguf_files:quality",
    "gguf-load": "gguf_files:load",
    "shapes": "random_shapes:tables",
    "inheritance": "inheritance:tables",
    "chat": "speculation:chat",
    "learned": "learning:new_prompts",
    "agent": "learning:agent",
    "depth": "conditions:depth",
    "kv-cache": "kv_cache:tables",
    "busy": "conditions:busy",
    "server": "serving:tables",
    "fairness": "fairness:tables",
    "scoring": "scoring:tables",
    "images": "images:tables",
    "embeddings": "embeddings:tables",
    "editing": "editing:tables",
    "load": "start_up:tables",
    "embedded": "embedded:tables",
    "moe": "experts:tables",
    "mamba": "recurrent:tables",
    "quality": "quality:tables",
    "sampler": "sampler:tables",
    "templates": "control_tokens:tables",
    "onnxruntime": "versus_onnxruntime:tables",
}
_ONLY_BY_NAME = {"onnxruntime"}  # it needs packages that nothing else does
_NEED_PROMPTS = {"chat", "learned", "quality", "gguf-quality", "inheritance", "kv-cache"}


def cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = re.sub(r"\((R|TM)\)", "", fields.get("model name", platform.machine()))
    # A virtual machine often hides the product's name, but not its generation.
    return f"{name} (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else name


def engine_threads() -> int:
    """Returns the threads that an engine starts by default, so that llama.cpp gets as many."""
    with tempfile.TemporaryDirectory() as folder:
        pool = Path(folder) / "pool.so"
        link([], pool, HOST)
        return default_threads(ctypes.CDLL(str(pool)))


def run_section(name: str, settings: Settings, page: Path, machine: str) -> None:
    for table in pkgutil.resolve_name(f"benchmarks.{SECTIONS[name]}")(settings):
        print(f"\n{table.render()}\n", flush=True)
        write_table(page, table, f"{machine}; section `{name}`.")
        if table.columns == VERSUS:
            pkgutil.resolve_name("benchmarks.chart:draw")(page)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}")
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's questions, as JSON Lines")
    parser.add_argument("--page", type=Path, default=PAGE, help="a copy of the page to write to instead")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--large-model", default=LARGE_MODEL, help="an empty name leaves it out")
    parser.add_argument("--threads", type=int, help="for both engines; by default as many as Gorgon chooses")
    parser.add_argument("--rounds", type=int, help="by default each section has its own number")
    parser.add_argument("--cpu", help="the CPU's name in the captions, if the system's is not telling")
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source tree; fetched and built if left out")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if not arguments.prompts and (needy := _NEED_PROMPTS.intersection(arguments.sections)):
        parser.error(f"the section {min(needy)} needs --prompts")
    for path in (arguments.page, arguments.prompts):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sections = arguments.sections or [name for name in SECTIONS if name not in _ONLY_BY_NAME]
    if not arguments.prompts and (left_out := sorted(_NEED_PROMPTS.intersection(sections))):
        print(f"Without --prompts, these sections stay as they are: {', '.join(left_out)}")
        sections = [name for name in sections if name not in left_out]
    threads = arguments.threads or engine_threads()
    settings = Settings(
        arguments.model, arguments.large_model, threads, arguments.prompts, arguments.llama_cpp, arguments.rounds
    )
    machine = f"{arguments.cpu or cpu_name()}, variant `{default_isa()}`, {threads} thread{'s' * (threads > 1)}"
    failed = []
    for name in sections:
        began = time.perf_counter()
        # In a process of its own, a section inherits no threads or memory, and its failure costs no other.
        process = multiprocessing.get_context("spawn").Process(
            target=run_section, args=(name, settings, arguments.page, machine)
        )
        process.start()
        process.join()
        print(
            f"== {name} {'failed after' if process.exitcode else 'took'} {time.perf_counter() - began:.0f} s",
            flush=True,
        )
        if process.exitcode:
            failed.append(name)
    if failed:
        sys.exit(f"These sections failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
