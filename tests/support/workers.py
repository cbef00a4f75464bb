"""What pytest-xdist's workers share."""

import os


def shared_folder(tmp_path_factory, name):
    """Returns a folder that is the same for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / name
    folder.mkdir(exist_ok=True)
    return folder
