"""Files as people save them give the same inputs as clean ones, or a refusal that names the line."""

import codecs
import csv
import io
import warnings
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpnet as wn
from warpnet.cli import decoding
from warpnet.cli.header import Dialect
from warpnet.cli.inputs import InputFile

pytestmark = pytest.mark.filterwarnings("ignore::warpnet.WarpNetWarning")

TEXTS = ["Café, “crème”; 5 €", "two\nlines", 'say "hi"']
TABLE = 'id,text\n1,"Café, “crème”; 5 €"\n2,"two\nlines"\n3,"say ""hi"""\n'


def located(records):
    return [(record.line, record.text) for record in records]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (b"", "cp1252"),
    ],
)
def test_encodings_and_line_ends(read, mark, encoding, line_end):
    content = mark + TABLE.replace("\n", line_end).encode(encoding)
    assert located(read("a.csv", content)) == list(zip([2, 3, 5], TEXTS, strict=True))


def test_windows_1252_is_noticed_however_late(read):
    with pytest.warns(wn.WarpNetWarning, match="line 50001.*Windows-1252"):
        assert read("a.txt", b"plain\n" * 50_000 + b"caf\xe9\n")[-1].text == "café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["£5 or €6", "it’s – é", "ID3 é", '<meta charset="koi8-r"> é'])  # noqa: RUF001
def test_text_reads_the_same_wherever_a_block_ends(read, monkeypatch, encoding, text):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 32)
    for length in range(1, 33):
        lines = ["x" * length, text, "", text]
        assert located(read("a.txt", "\r\n".join(lines).encode(encoding)))[1:] == [(2, text), (4, text)]


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_LINE", 100_000)
    assert len(read("a.txt", "a\n" + "x" * 100_000 + "\n")) == 2
    with pytest.raises(wn.InputError, match="line 2: longer than 100,000"):
        read("a.txt", "a\n" + "x" * 100_001 + "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["€6", "naïve", "déjà vu", "¿Qué tal?", "æøå", "a\xa0b", "ÄÖÜ äöü ß", "«oui»", "óþýður", "décélérés"]
)
def test_short_files(read, text, encoding):
    assert located(read("a.txt", f"{text}\r\n".encode(encoding))) == [(1, text)]
    assert located(read("a.csv", f"id;text\r\n1;{text}\r\n".encode(encoding))) == [(2, text)]


def test_the_warning_shows_how_another_code_page_was_misread(read):
    with pytest.warns(wn.WarpNetWarning, match="line 2: .*Windows-1252, giving 'pøíli.*--encoding"):
        read("a.txt", "ok\nto je příliš".encode("cp1250"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("say привет", "cp1251"),
        ("добрый день", "koi8-r"),
        ("καλημέρα κόσμε", "cp1253"),
        ("今天天气很好", "gbk"),
        ("這部電影非常好看而且很感人", "big5"),
        ("안녕하세요", "euc-kr"),
        ("こんにちは", "shift_jis"),
        ("مرحبا بالعالم", "cp1256"),
    ],
)
def test_another_alphabet_s_code_page_is_refused_until_it_is_named(read, text, encoding):
    content = f"plain\n{text}\n".encode(encoding)
    with pytest.raises(wn.InputError, match=r"line 2: .*--encoding"):
        read("a.txt", content)
    assert read("a.txt", content, encoding=encoding)[1].text == text


def test_utf_8_with_many_control_characters_is_still_text(read):
    assert located(read("a.txt", "\x1b[1mcafé\x1b[0m\x07\n")) == [(1, "\x1b[1mcafé\x1b[0m\x07")]


def test_a_named_encoding_is_used(read):
    assert located(read("a.txt", "привет".encode("cp1251"), encoding="cp1251")) == [(1, "привет")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.TXT", " a, b \n\n \t\nc\u2028d\n\ufeffe\n\x1a", [(1, "a, b"), (4, "c\u2028d"), (5, "e")]),
        ("a.CSV", "ID; TEXT \n1;a, b\n2;c, d\n", [(2, "a, b"), (3, "c, d")]),
        ("a.csv", "id\ttext\n1\ta, b\n", [(2, "a, b")]),
        ("a.csv", "sep=;\nid;text\n1;a\n", [(3, "a")]),
        ("a.csv", "sep=,\ntext\na\n", [(3, "a")]),
        ("a.csv", "Reviews\nid,text\n1,a\n\n,\n2,b\n", [(3, "a"), (6, "b")]),
        ("a.csv", "Reviews;;\n;;\nid;text;stars\n1;a;5\n", [(4, "a")]),
        ("a.csv", "Reviews, May, 2024\n\nid,text\n1,a\n", [(4, "a")]),
        ("a.csv", "Reviews, May 2024\nid,text\n1,a\n", [(3, "a")]),
        ("a.csv", '"Best" reviews\nid,text\n1,a\n', [(3, "a")]),
        ("a.csv", "Reviews\ntext\na\nb\n", [(3, "a"), (4, "b")]),
        ("a.csv", "Reviews, May\ntext\na, b\n", [(3, "a, b")]),
        ("a.csv", "Reviews\n\ntext\n\na\n", [(5, "a")]),
        ("a.csv", "Reviews\nMay\n\ntext\n\na\nimage\nb\n", [(6, "a"), (7, "image"), (8, "b")]),
        ("a.csv", "from,May\n\ntext,kind\n\na,image\nb,2\n", [(5, "a"), (6, "b")]),
        ("a.csv", "from,May,2024\n\nid,text\n\n1,a\n", [(5, "a")]),
        ("a.csv", "# made,in,May\nid,text\n1,a\n", [(3, "a")]),
        ("a.csv", "Text;;\nid;text;stars\n1;a;5\n", [(3, "a")]),
        ("a.csv", '"Reviews\nid,text\n1,a\n', [(3, "a")]),
        ("a.csv", '"Order\nnumber",text\n1,a\n', [(3, "a")]),
        ("a.csv", "text\ntext\na\n", [(2, "text"), (3, "a")]),
        ("a.csv", "Reviews, May, 2024\r\r\nid,text\r\r\n1,a\r\r\n", [(5, "a")]),
        ("a.csv", "Text\nid,text\n1,a\n", [(3, "a")]),
        ("a.csv", "text\na, b\nc, text\nd; e\n", [(2, "a, b"), (3, "c, text"), (4, "d; e")]),
        ("a.csv", ",text\n0,a\n", [(2, "a")]),
        ("a.csv", 'id, text\n1, "a, b"\n', [(2, "a, b")]),
        ("a.csv", "text,note\na\nb,c,,\n", [(2, "a"), (3, "b")]),
        ("a.csv", "id,text\n1,\n2,b\n", [(2, ""), (3, "b")]),
        ("a.csv", "id,text\n", []),
        ("a.csv", "", []),
        ("a.csv", f"id,text\n1,{'x' * 200_000}\n", [(2, "x" * 200_000)]),
        ("a.tsv", 'sentence\tlabel\n"No," she said\t1\n"a\tb"\t0\n', [(2, '"No," she said'), (3, "a\tb")]),
        ("a.jsonl", '{"Text": " a"}\n\n"b"\n{"text": null}\n', [(1, " a"), (3, "b"), (4, "")]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_layouts(read, name, content, expected):
    assert located(read(name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.csv", "text,Body\na,b\n", {"column": "body"}, [(2, "b")]),
        ("a.csv", "Text,text\na,b\n", {"column": "Text"}, [(2, "a")]),
        ("a.txt", "id\tbody\n1\tb\n", {"column": "body"}, [(2, "b")]),
        ("a.dat", "text\na\n", {"format": "csv"}, [(2, "a")]),
        ("a.csv", "a\nb, c\n", {"dialect": Dialect(header=False, delimiter=";")}, [(1, "a"), (2, "b, c")]),
        ("a.tsv", '7\t"a\n8\tb"\n', {"column": "2", "dialect": Dialect(None, False, False)}, [(1, '"a'), (2, 'b"')]),
        (
            "a.csv",
            '"a, b";1\n"c, d";2\n',
            {"column": "1", "dialect": Dialect(header=False)},
            [(1, "a, b"), (2, "c, d")],
        ),
        ("a.csv", "from,May\nid,text\n1,a\n", {"dialect": Dialect(skip=1)}, [(3, "a")]),
    ],
)
def test_settings(read, name, content, settings, expected):
    assert located(read(name, content, **settings)) == expected


def test_ids_and_pairs_come_along(read):
    (row,) = read("a.csv", "Key,q,a\n007,x,y\n", column="q", pair_column="a", id_column="key")
    assert row.fields() == {"index": 0, "line": 2, "id": "007", "input": "x", "pair": "y"}
    assert read("a.jsonl", '{"text": "x", "key": 0}', id_column="key")[0].fields()["id"] == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café\n".encode() + b"caf\xe9\n", r"a\.txt, line 2: not UTF-8, although line 1 is"),
        ("a.txt", b"caf\xe9\n" + "café\n".encode(), "line 1: not UTF-8, although line 2 is"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not valid utf-16"),
        ("a.txt", b"a line of ordinary text\nand one with \0\n", "line 2: holds NUL"),
        ("a.csv", b"PK\x03\x04...", "Excel workbook"),
        ("a.dat", "a", "unknown extension.*--format"),
        ("a.csv", "id,name\n1,a\n", "line 1: no column is called 'text'; choose from 'id', 'name'"),
        ("a.csv", "hello\nworld\n", "line 1: .*--no-header"),
        ("a.csv", "id,kind\n1,text\n2,b\n", "line 1: no column.*--skip 1 if line 2 is the header"),
        ("a.csv", "id,kind\r\r\n1,text\r\r\n2,b\r\r\n", "line 1: no column"),
        ("a.csv", "id, kind\n1, text\n2, b\n", "line 1: no column"),
        ("a.csv", "hello\nworld\ntext\nb\n", "line 1: no column"),
        ("a.csv", '"id,text\n1,a\n', "line 1: no column"),
        ("a.csv", "\n" * 100 + "text\na\n", "line 1: 100 blank lines and no header.*--skip"),
        ("a.csv", 'id,text\n1,"a" b\n', "line 2: a quoted cell"),
        ("a.txt", "こんにちは、世界".encode("shift_jis"), "line 1: not valid cp1252.*--encoding"),
        ("a.txt", "café\n".encode() * 50_000 + b"caf\xe9\n", "line 50001: not valid utf-8"),
        ("a.txt", b"caf\xe9\n" * 50_000 + "café\n".encode(), "line 1: not UTF-8, although line 50001 is"),
        ("a.csv", "text,text\na,b\n", "line 1: the columns 'text', 'text' all fit"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: 3 cell"),
        ("a.csv", "id,text\n1,a\nb\n", "line 3: 1 cell"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quoted cell"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb "c" d\n', "line 2: a quoted cell.*--no-quotes"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "line 2: not JSON"),
        ("a.jsonl", "[" * 200_000, "line 1: not JSON"),
        ("a.jsonl", "[1, 2]", "line 1: expected a JSON object or string"),
        ("a.jsonl", '{"text": 5}', "line 1: 'text' must be a string, got 5"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: no key is called 'text'; choose from 'body'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_refusals(read, name, content, message):
    with pytest.raises(wn.InputError, match=message):
        read(name, content)


def test_what_is_left_out_or_empty_is_announced(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read("a.csv", "Title\nid,text\n1,a\n2,\n3,\n")
    title, empty = (str(warning.message) for warning in caught)
    assert "the header is on line 2" in title
    assert "2 row(s) have no text, the first on line 4" in empty


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nhello\nworld,1\nagain\nb,0\n", "line 2, .*fewer cells than the header"),
        ("a.csv", "text,label\na,1\n,\nb,0\n,\nc,1\n", "line 3, .*an empty row is left out"),
        ("a.csv", "text\na\n\nb\n", "line 3, .*an empty row is left out"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", "line 3, .*the header comes again"),
        ("a.csv", '"text"\n"1","a"\n"2","b"\n', "line 2, .*a row's name"),
        ("a.tsv", "text\n1\ta\n2\tb\n", "line 2, .*a row's name"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\t6 ft 2"\n', "line 2, .*--no-quotes"),
    ],
)
def test_a_row_that_may_mean_something_else_is_announced_once(read, name, content, message):
    with pytest.warns(wn.WarpNetWarning, match=message) as caught:
        read(name, content)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\nfirst\n""\nthird\n'),
        ("a.tsv", 'text\r\nfirst\r\n""\r\nthird\r\n\r\n'),
        ("a.csv", '"text"\n"first"\n" "\n"third"\n'),
        ("a.csv", '"id","text"\n"1","first"\n"",""\n"3","third"\n'),
        ("a.csv", ",text\n0,first\n1,\n2,third\n,\n"),
        ("a.jsonl", '\n"first"\nnull\n"third"\n'),
        ("a.jsonl", '\n{"text": "first"}\n{"text": NaN}\n{"text": "third"}\n'),
        ("a.json", '[\n"first",\nnull,\n"third"]'),
        ("a.json", '[\n{"text": "first"},\n{"text": NaN},\n{"text": "third"}]'),
    ],
)
def test_a_missing_value_keeps_its_row(read, name, content):
    with pytest.warns(wn.WarpNetWarning, match=r"1 row\(s\) have no text, the first on line 3") as caught:
        assert [record.text for record in read(name, content)] == ["first", "", "third"]
    assert len(caught) == 1


@given(st.lists(st.text('ab ,;|\t"\né#', max_size=6), max_size=8), st.booleans())
def test_any_single_column_that_the_csv_module_writes_reads_back(tmp_path_factory, texts, has_header):
    texts = [text.strip() for text in texts]
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_MINIMAL if has_header else csv.QUOTE_ALL).writerows(
        [text] for text in (["text", *texts] if has_header else texts)
    )
    path = tmp_path_factory.mktemp("column") / "a.csv"
    path.write_bytes(content.getvalue().encode())
    assert [record.text for record in InputFile(str(path), dialect=Dialect(header=has_header))] == texts


@given(st.lists(st.text('ab ,;|\t"\né#', max_size=12), max_size=8), st.sampled_from(",;\t|"), st.booleans())
def test_any_table_that_the_csv_module_writes_reads_back(tmp_path_factory, texts, delimiter, text_first):
    content = io.StringIO()
    rows = [("id", "text"), *enumerate(texts)]
    csv.writer(content, delimiter=delimiter).writerows(row[::-1] if text_first else row for row in rows)
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_bytes(content.getvalue().encode())
    assert [record.text for record in InputFile(str(path))] == [text.strip() for text in texts]


@pytest.mark.parametrize("title", ["Reviews", "Reviews, May 2024", '"Best" of 2024', "Export; all"])
@pytest.mark.parametrize("columns", [["Text"], ["id", "text"], ["text", "id", "stars"]], ids=len)
def test_a_title_changes_nothing_whether_typed_or_saved_as_a_cell(read, title, columns):
    rows = [columns, *([text if name.lower() == "text" else 7 for name in columns] for text in TEXTS)]
    for delimiter, typed in product(",;\t", (False, True)):
        content = io.StringIO()
        content.write(f"{title}\n" * typed)
        csv.writer(content, delimiter=delimiter).writerows(rows if typed else [[title], *rows])
        assert [record.text for record in read("a.csv", content.getvalue())] == TEXTS


def test_a_padded_title_above_a_table_with_spaces_after_its_commas(read):
    with pytest.warns(wn.WarpNetWarning, match="the header is on line 2"):
        assert [record.text for record in read("a.csv", "Report,,\nid, text\n1, a\n")] == ["a"]
