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
    """Compare the model's logits, embeddings or scores with those of transformers in float32."""
    from gorgon.evaluation.agreement import check_model
    from gorgon.evaluation.embeddings import EmbeddingAgreement

    result = check_model(model, quantization, text, tokens, dump, threads, device, adapter, kv_cache)
    if isinstance(result, EmbeddingAgreement):
        print(f"texts            {result.texts}")
        print(f"relative L2      {result.relative_l2:.3g}")
        print(f"largest error    {result.largest_error:.3g}")
        if result.least_cosine is not None:
            print(f"least cosine     {result.least_cosine:.6f}")
        return
    print(f"tokens           {result.tokens}")
    print(f"relative L2      {result.relative_l2:.3g}")
    print(f"mean KL          {result.mean_kl:.3g}")
    print(f"largest KL       {result.max_kl:.3g}")
    print(f"top-1 agreement  {result.top1:.1%}")
