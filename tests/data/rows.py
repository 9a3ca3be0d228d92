"""Fields, rows, readers and writers that the data tests share."""

import csv
import io
import itertools
import json

from hypothesis import settings

from octavo.data import ColumnMapper, Field

FIELDS = {"input": Field(("input", "article", "text")), "output": Field(("output", "summary"), role="reference")}
ROWS = [{"input": 'He said, "é; 東京"\nand left', "output": "007"}, {"input": "NA", "output": "1999-01-01"}]

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def read_rows(source, fields, columns=None, limit=None):
    return list(itertools.islice(ColumnMapper(fields, columns).iter_rows(source), limit))


def format_table(rows, delimiter=",", header=("input", "output")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *([row["input"], row["output"]] for row in rows)])
    return text.getvalue()


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
