"""The rules by which the tests are laid out."""

from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
# These span the package.
NOT_MIRRORS = {"release", "support"}


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("tests", cache_dir=None)


def test_nothing_imports_a_test_module_or_a_conftest(imports):
    private = [module for module in imports.modules if module.rpartition(".")[2].startswith(("test_", "conftest"))]
    assert __name__ in private
    importers = {module: imports.find_modules_that_directly_import(module) for module in private}
    assert not {module: names for module, names in importers.items() if names}, "move what they share to tests/support"


def test_each_folder_of_tests_mirrors_one_of_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").glob("*/**/test_*.py")}
    mirrors = [folder for folder in folders if folder.parts[0] not in NOT_MIRRORS]
    assert Path("protocol") in mirrors
    assert [folder for folder in mirrors if not (ROOT / "gorgon" / folder).is_dir()] == []
