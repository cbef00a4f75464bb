"""`gorgon cache`."""

from typing import Annotated

import typer

app = typer.Typer(help="Inspect or empty the JIT cache.", no_args_is_help=True)

_ALL_HELP = "Also remove the converted models whose source is gone."


@app.command("list")
def list_entries() -> None:
    """List the cached entries, such as compiled libraries and converted weights."""
    from gorgon.cache import Cache

    cache = Cache()
    entries = cache.entries()
    for entry in entries:
        print(f"{entry.kind:8} {entry.size_bytes / 1e6:9.1f} MB  {entry.created:%Y-%m-%d %H:%M}  {entry.label}")
    print(f"{len(entries)} entries, {sum(entry.size_bytes for entry in entries) / 1e6:.1f} MB in {cache.folder}")


@app.command()
def clear(everything: Annotated[bool, typer.Option("--all", help=_ALL_HELP)] = False) -> None:
    """Remove every entry that can be made again. Trained heads and downloads stay."""
    from gorgon.cache import Cache
    from gorgon.packaging.models.removal import clear_cache

    freed, kept = (Cache().clear(), []) if everything else clear_cache(Cache())
    for name in kept:
        print(f"Kept {name}, which runs without its source; add --all to remove it")
    print(f"Freed {freed / 1e6:.1f} MB")
