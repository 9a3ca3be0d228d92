import csv

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import InputError
from octavo.data import Field
from tests.data.rows import FIELDS, ROWS, format_table, read_rows, seeded, write_file

CELLS = st.text(',;"|\t\n aé', min_size=1).filter(lambda text: text == text.strip())


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@seeded
@given(
    rows=st.lists(st.fixed_dictionaries({"input": CELLS, "output": CELLS}), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
)
def test_table_round_trips_unless_every_line_is_also_a_row(tmp_path_factory, rows, delimiter):
    text = format_table(rows, delimiter)
    try:
        assert read_rows(write_file(tmp_path_factory.getbasetemp() / "table.csv", text), FIELDS) == rows
    except InputError as error:
        assert "ambiguous" in str(error)
        assert all(line.count(delimiter) == 1 for line in text.splitlines() if line.strip())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('article\tsummary\n"We won," he said.\tA win\n', [('"We won," he said.', "A win")]),
        ('article\tsummary\n"Unclosed\ta\n"Quoted"\tb\n', [('"Unclosed', "a"), ('"Quoted"', "b")]),
        ('article\tsummary\n"A ""quoted"" cell"\ta\n', [('A "quoted" cell', "a")]),
        ('article,summary\n"First, second\nthird",a\n', [("First, second\nthird", "a")]),
        ("article,summary\n cafe\u0301 ,1990.0\n", [("caf\u00e9", "1990")]),
        ("article,summary\na,b\narticle,summary\nc,d\n", [("a", "b"), ("c", "d")]),
        ("article,summary,note,Note\na,b,c,d\n", [("a", "b")]),
    ],
    ids=["leading-quote", "unclosed", "quoted-tsv", "line-break", "reformatted", "concatenated", "unread-duplicate"],
)
def test_table_yields_expected_rows(content, expected, tmp_path):
    rows = read_rows(write_file(tmp_path / "table.tsv", content), FIELDS)
    assert [(row["input"], row["output"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('article\tsummary\n"Open\ta\nSecond\tb\nIt is 15"\tc\nFourth\td\n', "lines 2 to 4 .* ambiguous"),
        ('article,summary\n"Open,a\nSecond,b\nIt is 15",c\nFourth,d\n', "lines 2 to 4 .* ambiguous"),
        ('input,output\na,"b\nc,d', "line 2 to line 3 .* unbalanced quote"),
        ("input,output\n#NAME?,b", "row 1 .* no value in the column 'input'"),
        ("input,output\na,b,c", "line 2 .* more cells"),
        ("text,summary,Text\narticle,s,label\n", "several columns named 'text'"),
        ("text,summary,text\narticle,s,label\n", "several columns named 'text'"),
    ],
)
def test_ambiguous_table_raises_input_error(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_rows(write_file(tmp_path / "table.csv", content), FIELDS)


def test_totals_row_raises_input_error(tmp_path):
    fields = {"context": Field(("context",)), "question": Field(("question",))}
    path = write_file(tmp_path / "table.csv", "id,context,question,answer\n1,a,b,7\nTotal,,,7\n")
    with pytest.raises(InputError, match=r"row 2 .*'Total'.* totals"):
        read_rows(path, fields)


def test_long_cell_is_read_without_changing_csv_field_size_limit(tmp_path):
    limit = csv.field_size_limit()
    rows = [{"input": "a" * (limit + 1), "output": "b"}, *ROWS]
    assert read_rows(write_file(tmp_path / "table.csv", format_table(rows)), FIELDS, limit=1) == rows[:1]
    assert csv.field_size_limit() == limit


def test_workbook_reads_sheet_with_known_header(tmp_path):
    table = [["Export"], [], ["Article", "Summary"], *(list(row.values()) for row in ROWS), [], ["year", 1990.0]]
    path = write_workbook(tmp_path / "book.xlsx", notes=[["About this file"]], table=table)
    assert read_rows(path, FIELDS) == [*ROWS, {"input": "year", "output": "1990"}]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"train": [["input", "output"], ["a", "b"]], "test": [["input", "output"]]}, r"sheets \['train', 'test'\]"),
        ({"table": [["input", "output"], ["a", "#DIV/0!"]]}, "row 1 .* no value in the column 'output'"),
    ],
)
def test_invalid_workbook_raises_input_error(sheets, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_rows(write_workbook(tmp_path / "book.xlsx", **sheets), FIELDS)
