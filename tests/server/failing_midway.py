"""The command line, with a server whose long responses fail after their first write."""

from gorgon.cli.main import main
from gorgon.server import generation


def _pieces(response):
    yield from (b" " * generation._WRITE_BYTES, b" ")
    raise MemoryError


if __name__ == "__main__":
    generation.json_pieces = _pieces
    main()
