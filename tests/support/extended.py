"""A pytest plugin that marks the tests which CI runs and a plain `make test` leaves out, to stay quick."""

import pytest

FIXTURES = {"real_model", "emulator"}
# Tests get the emulated GPU through these parameters too, and ask for its fixture only once they run.
DEVICE_PARAMETERS = ("gpu", "device")
PATHS = (
    "tests/compiler/backends/",
    "tests/compiler/models/test_real_gpt2.py",
    "tests/compiler/test_dump.py",
    "tests/packaging/apps/test_android.py",
    "tests/packaging/apps/test_apple_and_windows.py",
    "tests/packaging/apps/test_desktop.py",
    "tests/runtime/native/test_sanitizers.py",
    "tests/runtime/native/text/test_fuzz.py",
    "tests/server/page/",
    "tests/server/test_fairness.py",
    "tests/training/test_runs.py",
)


def _is_extended(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    emulates = any(parameters.get(name) == "emulated" for name in DEVICE_PARAMETERS)
    return emulates or FIXTURES.intersection(item.fixturenames) or item.nodeid.startswith(PATHS)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(items):
    for item in filter(_is_extended, items):
        item.add_marker(pytest.mark.extended)
