"""A wheel with just enough of Gorgon to run bundles, for Python apps."""

import ast
import base64
import hashlib
import importlib.metadata
import zipfile
from pathlib import Path

from gorgon.formats.backends import BACKENDS

REQUIREMENTS = (
    "filelock>=3.13",
    "jinja2>=3.1.6",
    "llguidance>=1.9",
    "numpy>=2.3",
    "platformdirs>=4",
    "pydantic>=2.8",
    "rich>=13",
    "tokenizers>=0.22,<1",  # 1.0 has another interface; in the whole of Gorgon, transformers keeps it out
)

_ROOT = Path(__file__).parents[3]
# Imported only on the way to compiling a model or writing a bundle.
_LEFT_OUT = ("gorgon.compiler.build", "gorgon.compiler.layers", "gorgon.packaging.apps")


def write_runtime_wheel(folder: Path) -> Path:
    version = importlib.metadata.version("gorgon")
    info = f"gorgon_runtime-{version}.dist-info"
    metadata = [
        *("Metadata-Version: 2.4", "Name: gorgon-runtime", f"Version: {version}"),
        *("Summary: Runs Gorgon bundles, without the compiler", "License-Expression: Apache-2.0"),
        *("Requires-Python: >=3.11", *(f"Requires-Dist: {requirement}" for requirement in REQUIREMENTS)),
    ]
    files = {path.relative_to(_ROOT).as_posix(): path.read_bytes() for path in _runtime_sources()}
    files["gorgon/py.typed"] = b""
    files[f"{info}/METADATA"] = "".join(f"{line}\n" for line in metadata).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: gorgon\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"gorgon_runtime-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)  # without a date, so that the same sources give the same wheel
            member.external_attr = 0o100644 << 16
            wheel.writestr(member, content, zipfile.ZIP_DEFLATED)
    return path


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _runtime_sources() -> list[Path]:
    """The modules that `gorgon` imports, directly or not."""
    sources = []
    seen = set()
    waiting = ["gorgon"]
    waiting += [f"gorgon.runtime.backends.{name}.device" for name in BACKENDS]  # imported by name
    while waiting:
        name = waiting.pop()
        base = _ROOT.joinpath(*name.split("."))
        path = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
        if name in seen or not path.is_file():
            continue
        seen.add(name)
        sources.append(path)
        needed = (name.rpartition(".")[0], *_imports(path))
        waiting += [module for module in needed if module.startswith("gorgon.") and not module.startswith(_LEFT_OUT)]
    return sorted(sources)


def _imports(path: Path) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names
