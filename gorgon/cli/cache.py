"""`gorgon cache`."""

import typer

app = typer.Typer(help="Inspect or empty the JIT cache.", no_args_is_help=True)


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
def clear() -> None:
    """Remove every entry. Trained heads and downloads stay."""
    from gorgon.cache import Cache

    print(f"Freed {Cache().clear() / 1e6:.1f} MB")
