"""Assembles the commands, and turns expected failures into one line."""

import io
import sys
from typing import Annotated

import typer

from gorgon import __version__
from gorgon.cli import (
    bench,
    cache,
    calibrate,
    chat,
    check,
    compile,
    convert,
    models,
    package,
    serve,
    train_heads,
    verify,
)
from gorgon.cli.log import show_log
from gorgon.cli.output import guarding_output, tell
from gorgon.errors import GorgonError
from gorgon.support.bus_errors import catch_bus_errors

_RUN = "Run a model"
_SHIP = "Compile and ship"
_TUNE = "Tune and measure"
_DISK = "Manage the disk"

app = typer.Typer(
    help="Compile Hugging Face models and run them on this device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(rich_help_panel=_RUN)(chat.run)
app.command(rich_help_panel=_RUN)(chat.chat)
app.command(rich_help_panel=_RUN)(serve.serve)
app.command("compile", rich_help_panel=_SHIP)(compile.compile_bundle)
app.command(rich_help_panel=_SHIP)(convert.convert)
app.command(rich_help_panel=_SHIP)(package.package)
app.command(rich_help_panel=_SHIP)(verify.verify)
app.command(rich_help_panel=_TUNE)(train_heads.train_heads)
app.command(rich_help_panel=_TUNE)(calibrate.calibrate)
app.command(rich_help_panel=_TUNE)(check.check)
app.command(rich_help_panel=_TUNE)(bench.bench)
app.add_typer(models.app, name="models", rich_help_panel=_DISK)
app.add_typer(cache.app, name="cache", rich_help_panel=_DISK)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gorgon {__version__}")
        raise typer.Exit


@app.callback()
def _root_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdin, sys.stdout):  # a model may write what the terminal cannot show
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    show_log()
    catch_bus_errors()
    try:
        with guarding_output():
            app(prog_name="gorgon")
    except GorgonError as error:
        tell(f"error: {error}")
        sys.exit(1)
