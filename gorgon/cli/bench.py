"""`gorgon bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gorgon.cli.flags import Model, with_shared_flags
from gorgon.errors import GorgonError


@with_shared_flags
def bench(
    model: Model,
    prompts: Annotated[Path | None, Option(help="JSONL with prompt, turns or messages, or a prompt per line.")] = None,
    per_category: Annotated[int | None, Option(min=1, help="Use only the first prompts of each category.")] = None,
    json_file: Annotated[Path | None, Option("--json", help="Also write the figures here.")] = None,
    *,
    engine_options: dict[str, Any],
    request_options: dict[str, Any],
) -> None:
    """Measure speculation against plain decoding, by prompt category."""
    from gorgon.engine import Engine
    from gorgon.evaluation.prompts import read_prompts
    from gorgon.evaluation.speed import compare, render

    chosen = read_prompts(prompts, per_category)
    plain_options: dict[str, Any] = {**engine_options, "speculation": "off", "draft": None, "draft_rows": None}
    with Engine(model, **engine_options) as engine, Engine(model, **plain_options) as plain:
        [report] = compare(plain, [engine], chosen, request_options)
    print(render(report))
    if json_file:
        try:
            json_file.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            raise GorgonError(f"cannot write {json_file}: {error.strerror}; choose another file") from error
