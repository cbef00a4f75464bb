"""`gorgon check`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gorgon.cli.flags import Adapter, KvCache, Model, Quantization


def check(
    model: Model,
    quantization: Quantization = "auto",
    text: Annotated[Path | None, Option(help="A text file to score; else the model writes one.")] = None,
    tokens: Annotated[int, Option(min=2, help="How many tokens to score.")] = 600,
    dump: Annotated[Path | None, Option(help="A folder for the tokens and both sets of logits.")] = None,
    threads: Annotated[int | None, Option(help="The performance cores by default.")] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    adapter: Adapter = None,
    kv_cache: KvCache = "auto",
) -> None:
    """Compare the model's logits with those of transformers in float32."""
    from gorgon.evaluation.agreement import check_model

    result = check_model(model, quantization, text, tokens, dump, threads, device, adapter, kv_cache)
    print(f"tokens           {result.tokens}")
    print(f"relative L2      {result.relative_l2:.3g}")
    print(f"mean KL          {result.mean_kl:.3g}")
    print(f"largest KL       {result.max_kl:.3g}")
    print(f"top-1 agreement  {result.top1:.1%}")
