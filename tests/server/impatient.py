"""The command line, with a server that soon gives up on a client which does not read."""

from gorgon.cli.main import main
from gorgon.server import connections

if __name__ == "__main__":
    connections.STALL_SECONDS = 0.2
    main()
