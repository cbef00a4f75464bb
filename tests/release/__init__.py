import pytest

# So that a failed assertion in these helpers shows its values.
pytest.register_assert_rewrite("tests.release.answers", "tests.release.logits")
