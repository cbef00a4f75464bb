"""A pytest plugin that turns a skip into a failure wherever the test was meant to run.

That is every test under `--forbid-skips`, which CI passes. It is also every test marked `gpu`, since those are
deselected unless somebody asks for them.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail each test that would be skipped")


def pytest_configure(config):
    """Keeps the tests of GPUs out of a selection that does not name them, such as `-m slow`."""
    selection = config.option.markexpr
    if selection and "gpu" not in selection:
        config.option.markexpr = f"({selection}) and not gpu"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.getoption("forbid_skips") or item.get_closest_marker("gpu"):
        _fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    """Covers a whole module that skips itself, as `importorskip` does."""
    report = yield
    if collector.config.getoption("forbid_skips"):
        _fail_if_skipped(report)
    return report


def _fail_if_skipped(report):
    # pytest reports an expected failure as skipped, too.
    if report.skipped and not hasattr(report, "wasxfail"):
        _path, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{report.nodeid} must not be skipped: {reason.removeprefix('Skipped: ')}"
