"""`gorgon calibrate`."""

from typing import Annotated

from typer import Option

from gorgon.cli.flags import Model


def calibrate(
    model: Model,
    tokens: Annotated[int, Option(min=64, help="How many tokens the model writes.")] = 8192,
    threads: Annotated[int | None, Option(help="The performance cores by default.")] = None,
) -> None:
    """Make the model's q4 weights more accurate, from text that it writes itself."""
    from gorgon.training.calibration import calibrate

    print(f"Wrote {calibrate(model, tokens, threads)}; q4 weights of this model are now made with it")
