"""A pytest plugin that marks the tests which CI runs and a plain `make test` leaves out, to stay quick."""

import pytest

FIXTURES = {"real_model", "emulator"}
# Tests get the emulated GPU through these parameters too, and ask for its fixture only once they run.
DEVICE_PARAMETERS = ("gpu", "device")
PATHS = (
    "tests/compiler/backends/",
    "tests/compiler/models/test_drafters.py",
    "tests/compiler/models/test_real_gpt2.py",
    "tests/compiler/test_dump.py",
    "tests/compiler/test_plugins.py",
    "tests/packaging/apps/test_android.py",
    "tests/packaging/apps/test_apple_and_windows.py",
    "tests/packaging/apps/test_desktop.py",
    "tests/packaging/jit/test_jit.py::test_code_in_a_checkpoint_is_never_run",
    "tests/protocol/test_tool_order.py",
    "tests/release/test_heads.py",
    "tests/release/test_logits.py",
    "tests/release/test_package.py",
    "tests/runtime/native/test_sanitizers.py",
    "tests/runtime/native/text/test_fuzz.py",
    "tests/server/page/",
    "tests/server/test_fairness.py",
    "tests/server/test_soak.py",
    "tests/training/test_runs.py",
)
# Each family's case takes a compilation. These have every kind of layer between them, and the others are extended.
FAMILY_TESTS = "tests/compiler/models/test_families.py"
QUICK_CASES = {
    *("llama", "gpt2", "gemma4_text", "gpt_oss", "qwen3_5_moe_text", "lfm2_moe", "nemotron_h"),
    *("mamba", "rwkv6", "rwkv7"),
}


def _is_extended(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    emulates = any(parameters.get(name) == "emulated" for name in DEVICE_PARAMETERS)
    if item.nodeid.startswith(FAMILY_TESTS) and "case" in parameters and parameters["case"].name not in QUICK_CASES:
        return True
    return emulates or FIXTURES.intersection(item.fixturenames) or item.nodeid.startswith(PATHS)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(items):
    for item in filter(_is_extended, items):
        item.add_marker(pytest.mark.extended)
