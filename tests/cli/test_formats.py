"""JSON arrays, gzip and Parquet read as the plain formats do, and what cannot be read is refused with its cure."""

import bz2
import datetime
import gzip
import json
import lzma
import sys
import tarfile
import tracemalloc
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpnet as wn
from warpnet.cli import json_rows
from warpnet.cli.header import Dialect
from warpnet.cli.inputs import InputFile
from warpnet.cli.json_rows import JsonReader
from warpnet.cli.outputs import json_line

pytestmark = pytest.mark.filterwarnings("ignore::warpnet.WarpNetWarning")

TEXTS = ["Café, ] “crème”", "b"]
ROWS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]
FILES = {
    "a.txt": "\n".join(TEXTS),
    "a.csv": f'id;text\n0;"{TEXTS[0]}"\n1;b\n',
    "a.jsonl": "\n".join(map(json.dumps, ROWS)),
    "a.json": json.dumps(ROWS, ensure_ascii=False),
    "pretty.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
}


def texts(records):
    return [record.text for record in records]


@pytest.fixture
def parquet():
    """Gives the bytes of a Parquet file with these columns."""
    pyarrow = pytest.importorskip("pyarrow")
    writer = pytest.importorskip("pyarrow.parquet")

    def write(**columns):
        sink = pyarrow.BufferOutputStream()
        writer.write_table(pyarrow.table(columns), sink, row_group_size=1500)
        return sink.getvalue().to_pybytes()

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_reads_alike_plain_or_gzipped(read, name, encoding):
    content = FILES[name].encode(encoding)
    assert texts(read(name, content)) == TEXTS
    assert read(f"{name}.GZ", gzip.compress(content)) == read(name, gzip.compress(content)) == read(name, content)


def test_an_item_of_an_array_has_its_line_and_id(read):
    records = read("a.json", FILES["pretty.json"], id_column="id")
    assert [(record.line, record.id) for record in records] == [(2, 0), (6, 1)]


@given(st.lists(st.text(max_size=9) | st.dictionaries(st.text(max_size=3), st.none())), st.integers(1, 9))
def test_an_array_reads_the_same_however_it_is_cut_into_blocks(items, size):
    text = json.dumps(items, indent=1)
    blocks = (text[start : start + size] for start in range(0, len(text), size))
    assert [value for _, value in JsonReader(blocks, "a.json")] == items


def test_a_damaged_item_is_refused_without_reading_the_whole_array(monkeypatch):
    monkeypatch.setattr(json_rows, "LONGEST_LINE", 1000)
    blocks = iter(["[\n{damaged}", *[', "a"'] * 10_000])
    with pytest.raises(wn.InputError, match="line 2: not JSON"):
        list(JsonReader(blocks, "a.json"))
    assert len(list(blocks)) > 9000


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_an_array_on_one_line_is_not_held_in_memory(tmp_path, name):
    content = json.dumps(["x" * 1000] * 10_000).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    tracemalloc.start()
    try:
        assert InputFile(str(tmp_path / name)).check() == 10_000
        assert tracemalloc.get_traced_memory()[1] < len(content) / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK\x03\x04...", "is a workbook; save the sheet as CSV"),
        ("a.XLS", b"<html>", "is a workbook; save the sheet as CSV"),
        ("a.bin", b"PK\x03\x04...", "Excel workbook; .*save the sheet as CSV"),
        ("a.csv.bz2", bz2.compress(b"text"), "bzip2; unpack it"),
        ("a.csv.xz", lzma.compress(b"text"), "xz; unpack it"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:-6], "damaged or unfinished gzip"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:10] + b"\xff" * 20, "damaged or unfinished gzip"),
        ("a.json", '["a",\n"b"', "line 2: expected ',' or ']'"),
        ("a.json", '["a",\n"b', "line 2: not JSON"),
        ("a.json", '["a",', "line 1: not JSON"),
        ("a.json", '["a"]\n["b"]', "line 2: more follows"),
        ("a.json", "[" * 200_000, "line 1: not JSON"),
        ("a.json", '["a", "b", 3]', "line 1, item 3: expected a JSON object or string, got 3"),
        ("a.json", '{"text": {"0": "a"}}', "'text' must be a string.*one object for each row"),
        ("a.json", '{"data": [{"text": "a"}]}', "no key is called 'text'; choose from 'data'"),
        ("a.jsonl", '[\n"a"\n]', "line 1: not JSON.*--format json"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_refusals(read, name, content, message):
    with pytest.raises(wn.InputError, match=message):
        read(name, content)


def test_other_containers_are_refused_by_their_bytes(read):
    archive = gzip.compress(tarfile.TarInfo("a.csv").tobuf())
    for content, kind in {archive: "a tar archive", b"ARROW1\0\0": "Feather", b"SQLite format 3\0": "SQLite"}.items():
        with pytest.raises(wn.InputError, match=kind):
            read("a.bin", content)


def test_skip_is_refused_where_it_would_do_nothing(read):
    with pytest.raises(wn.InputError, match="--skip counts lines"):
        read("a.json", "[]", dialect=Dialect(skip=1))


def test_parquet_gives_every_row_with_its_id_and_pair(read, parquet):
    bodies = [None if number == 2000 else f" text {number}" for number in range(4000)]
    content = parquet(Body=bodies, key=range(4000), other=["b"] * 4000, unread=[b"\xff"] * 4000)
    with pytest.warns(wn.WarpNetWarning, match="the first on row 2001"):
        records = read("a.parquet", content, column="body", id_column="key", pair_column="other")
    assert texts(records) == [body or "" for body in bodies]
    assert records[-1].fields() == {"index": 3999, "id": 3999, "input": " text 3999", "pair": "b"}


def test_parquet_is_known_under_any_name_and_its_ids_become_json(read, parquet):
    content = parquet(text=["a"], day=[datetime.date(2024, 5, 1)], score=[float("nan")])
    for column, expected in {"day": b'"id": "2024-05-01", ', "score": b""}.items():
        (record,) = read("a.parquet.gzip", content, id_column=column)
        assert json_line(record.fields()) == b'{"index": 0, %s"input": "a"}\n' % expected


def test_parquet_refusals(read, parquet, monkeypatch):
    good = parquet(text=["a"])
    for content, message in {
        parquet(name=["a"]): "no column is called 'text'; choose from 'name'",
        parquet(text=[None, 5]): "row 2: 'text' must be a string, got 5",
        good[:-20]: "cannot be read as Parquet",
        b"text\na\n": "cannot be read as Parquet",
        gzip.compress(good): "cannot be piped or gzipped",
    }.items():
        with pytest.raises(wn.InputError, match=message):
            read("a.parquet", content)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(wn.UnsupportedError, match="pip install pyarrow"):
        read("a.parquet", good)


@pytest.mark.parametrize(
    ("content", "format"),
    [
        ("id,text\n1,a\n", "csv"),
        ("text\na\n", "csv"),
        ("id, text\n1, a\n", "csv"),
        ("Reviews\nid;text\n1;a, b\n", "csv"),
        ('"key","body"\n"1","a"\n', "csv"),
        ("1\ta b\n2\tc d\n", "csv"),
        ('{"text": "a"}\n', "json"),
        ('[\n  "a"\n]\n', "json"),
        ("Well, yes; no.\nSo, text, too.\n", None),
        ("It cost 1,000.\nA lot.\nimage\n", None),
        ("[1] A reference\n{sic}\n", None),
    ],
)
def test_plain_text_that_looks_like_another_format_is_announced(read, content, format):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert texts(read("a", content)) == [line.strip() for line in content.splitlines()]
        read("a", content, format="txt")
    assert [f"pass --format {format} " in str(warning.message) for warning in caught] == ([True] if format else [])
