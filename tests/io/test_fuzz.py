import pytest

from tests.io.fuzz import FORMATS, run_fuzzer


@pytest.mark.parametrize("format_name", FORMATS)
def test_mutated_files_are_read_or_raise_value_error(tmp_path, format_name):
    case_count, read_count, failures = run_fuzzer(format_name, tmp_path, seed=0, max_cases=120)
    assert failures == []
    assert 0 < read_count < case_count
