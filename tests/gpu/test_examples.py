import pytest
from example_runner import EXAMPLES, run_example


@pytest.mark.parametrize("path", EXAMPLES)
def test_example_launches_and_checks_its_result(path, tmp_path):
    assert " matches " in run_example(path, tmp_path)
