"""Assembles the commands, and turns expected failures into one line."""

import io
import sys

import typer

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
from gorgon.cli.output import guarding_output
from gorgon.errors import GorgonError

app = typer.Typer(
    help="Compile Hugging Face models and run them on this device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(chat.chat)
app.command()(serve.serve)
app.command("compile")(compile.compile_bundle)
app.command()(convert.convert)
app.command()(package.package)
app.command()(verify.verify)
app.command()(train_heads.train_heads)
app.command()(calibrate.calibrate)
app.command()(check.check)
app.command()(bench.bench)
app.add_typer(models.app, name="models")
app.add_typer(cache.app, name="cache")


def main() -> None:
    for stream in (sys.stdin, sys.stdout):  # a model may write what the terminal cannot show
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    show_log()
    try:
        with guarding_output():
            app(prog_name="gorgon")
    except GorgonError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
