import pytest

from nearkin.display.formatting import (
    escape_control_characters,
    format_number,
    format_percent,
    format_value,
    join_phrases,
)


@pytest.mark.parametrize(
    ("fraction", "text"),
    [(0, "0.0%"), (1e-6, "0.1%"), (0.8667, "86.7%"), (0.99999, "99.9%"), (1, "100.0%")],
)
def test_only_a_perfect_score_reads_as_perfect(fraction, text):
    assert format_percent(fraction) == text


def test_numbers_keep_their_whole_digits():
    assert [format_number(value) for value in (0.123456, 1234.5, 9999.7, 1234567.8)] == [
        *("0.1235", "1,234", "10,000", "1,234,568")
    ]


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[31m\r\n\u202e猫") == "a\\x1b[31m\\r\\n\\u202e猫"


def test_long_values_and_lists_are_truncated_visibly():
    assert format_value("one  two\nthree", 9) == "one two …"
    assert join_phrases("abcde", 2) == "a, b and 3 more"
