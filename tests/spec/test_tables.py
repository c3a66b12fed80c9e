import pytest

from tilescope.spec.errors import InputError
from tilescope.spec.tables import parse_table, read_table

NAMES = ("m", "time_us")


@pytest.mark.parametrize(
    "text",
    [
        "m,time_us\n4096,1234.5\n8,0.25\n",
        "\ufeffM;Time (us)\r\n4096;1234,5\r\n\r\n;\r\n8;0,25\r\n",
        'Timings, run 3\n\nm\ttime-us\t\n"4,096"\t"1,234.5"\t\n 8 \t.25',
        "sep=;\nm;time_us\n4.096;1.234,5\n# second run\nm;time_us\n8;2,5e-1\n",
        "m | time_us\r4 096 | 1 234.5\r8.0 | 0.25\r",
        "```\n| m | Time (µs) |\n|--:|:--|\n| 4096 | 1234.5 |\n| 8 | 0.25 |\n```\n",
        "run,m,time_us\n#1,4096,1234.5\n# warm, from here\n#2,8,0.25\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text):
    table = parse_table(text, NAMES)
    assert table.names[-2:] == NAMES
    assert table.numbers("m", whole=True) == [4096, 8]
    assert table.numbers("time_us") == [1234.5, 0.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,time_us\n\n1,2\n3,fast\n", "line 4: time_us is 'fast', which is not a number"),
        ("m,time_us\n1,inf\n", "line 2: time_us is 'inf', which is not a finite number"),
        ("m;time_us\n1;1,234\n", "line 2: time_us is '1,234', whose ',' may part thousands or decimals"),
        ("m,time_us\n1,2,5\n", "line 2: it has 3 cells, but the header has 2"),
        ('m,time_us\n1,"2\n3,4\n', "line 2: .*check its quotes"),
        ("m,M,time_us\n", "two columns are called 'm'"),
        ("1,2\n3,4\n", "has no header"),
    ],
)
def test_what_cannot_be_read_is_named_by_its_line(text, message):
    with pytest.raises(InputError, match=message):
        parse_table(text, NAMES).numbers("time_us")


@pytest.mark.parametrize(
    ("text", "message"),
    [("m" + "\r" * 5_000_000, "5,000,000 lines"), ("m" + ",x" * 9999 + "\n1" * 9999, "100,000,000 cells")],
    ids=["lines", "cells"],
)
def test_a_small_file_that_would_fill_memory_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_table(text, NAMES)


def test_a_whole_number_with_three_zero_decimals_is_not_a_thousand_times_larger():
    assert parse_table("m,time_us\n128.000,1\n", NAMES).numbers("m", whole=True) == [128]
    assert parse_table("m;time_us\n128.000;1\n4.096;1\n", NAMES).numbers("m", whole=True) == [128000, 4096]
    with pytest.raises(InputError, match="thousands or decimals"):
        parse_table("m;time_us\n128.000;1\n", NAMES).numbers("m", whole=True)


def test_a_file_that_is_missing_or_not_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        read_table(tmp_path / "absent.csv", NAMES)
    (tmp_path / "wide.csv").write_text("m,time_us\n1,2\n", encoding="utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        read_table(tmp_path / "wide.csv", NAMES)
