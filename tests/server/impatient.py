"""The command line, with a server that soon gives up on a client which does not read."""

from gorgon.cli.main import main
from gorgon.server import model_route

if __name__ == "__main__":
    model_route.STALL_SECONDS = 0.2
    main()
