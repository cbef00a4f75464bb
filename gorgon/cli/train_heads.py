"""`gorgon train-heads`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, echo

from gorgon.errors import GorgonError


def train_heads(
    invocation: Context,
    model: Annotated[str, Argument(help="Hub id, GGUF file, or checkpoint or adapter folder.")],
    output: Annotated[Path, Option("--output", "-o", help="Folder for the heads. An unfinished run in it resumes.")],
    kind: Annotated[str, Option(help="medusa, chained or eagle3.")] = "chained",
    init: Annotated[str | None, Option(help="Heads to start from, also a sibling's; auto picks them.")] = None,
    writer: Annotated[str | None, Option(help="A small sibling that writes the text, or self.")] = None,
    minutes: Annotated[float, Option(help="Time for writing and training together.")] = 10.0,
    write_minutes: Annotated[float | None, Option(help="The part of --minutes for writing text.")] = None,
    data: Annotated[Path | None, Option(help="Your prompts or chats: text, JSON, JSONL, YAML, CSV or TSV.")] = None,
    corpus: Annotated[Path | None, Option(help="Folder that keeps the model's writing for other runs.")] = None,
    depth: Annotated[int | None, Option(help="Draft positions to train: 3 on a CPU, 5 on a GPU.")] = None,
    draft_vocab: Annotated[int | None, Option(help="Draftable tokens: 12288 on a CPU, 16384 on a GPU.")] = None,
    intermediate_size: Annotated[int | None, Option(help="MLP width of chained and eagle3 heads.")] = None,
    context: Annotated[int, Option(help="Longest prompt plus answer, in tokens.")] = 2048,
    int8: Annotated[bool, Option("--int8", help="Store matrices as int8, which only Gorgon reads.")] = False,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    memory_gb: Annotated[float | None, Option(help="Cache size: 3 on a CPU, a third of a GPU's free memory.")] = None,
    seed: Annotated[int, Option(help="Seeds the prompts and the starting weights.")] = 0,
    install: Annotated[bool, Option(help="Copy the heads to where automatic speculation finds them.")] = True,
    measure: Annotated[bool, Option(help="Measure the speed-up at the end.")] = True,
    restart: Annotated[bool, Option("--restart", help="Discard an unfinished run.")] = False,
) -> None:
    """Train draft heads for a model, on text that it or a small sibling writes."""
    arguments = dict(locals())
    del arguments["invocation"]
    source = invocation.get_parameter_source("kind")
    if source and source.name == "DEFAULT":  # which gives way to the kind of --init
        arguments["kind"] = None
    from gorgon.training.options import TrainingOptions

    options = TrainingOptions(**arguments)
    if find_spec("torch") is None:
        raise GorgonError("training needs torch; run `pip install torch`")
    from gorgon.training import run

    echo(run.train_heads(options))
