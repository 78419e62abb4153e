"""The table, the JSON, the page and the drawings, from the library and from `warpnet profile`."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import warpnet as wn
from tests.models.tiny import FOLDER
from warpnet.cli import main
from warpnet.profiler import Ceilings, OpProfile, Pass, Report, units

MARKUP = '</title><script src="x">&{{ 7 * 7 }}'
LIMITS = Ceilings("cpu", "a processor", {"float32": 1e11}, 1e10, 1e-6)
PRODUCT = OpProfile("linear", "1 x 2 x 3", "float32", ("numpy",), 1, 0.01, 10**9, 10**7, "compute", 0.01)
SUM = OpProfile("add", "4", "float32", ("numpy",), 1, 0.005, 10**6, 10**7, "memory", 0.001)
PASS = Pass("forward pass", 3, 2, 16, 8, 0.04, LIMITS, (PRODUCT, SUM, replace(PRODUCT, seconds=0.03)))


def report_of(*passes, title="a title"):
    report = Report(title)
    report._finish(passes, 1.0)
    return report


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_figures():
    found = json.loads(report_of(PASS, replace(PASS, calls=1, graph_seconds=0.08)).to_json())
    part = found["passes"][0]
    assert (part["op_seconds"], part["graph_seconds"]) == pytest.approx((0.045, 0.04))
    assert (part["flop_utilisation"], part["bandwidth_utilisation"]) == pytest.approx((0.50025, 0.075))
    assert found["bandwidth_utilisation"] == pytest.approx(4 * 3e7 / 0.2 / 1e10)
    rows = [(row["count"], row["seconds"], row["roofline_share"], row["intensity"]) for row in part["rows"]]
    assert rows == [(2, 0.02, 0.5, 100), (1, 0.005, 0.2, 0.1)]
    assert [op["name"] for op in part["ops"]] == ["linear", "add", "linear"]


def test_the_table():
    lines = [" ".join(line.split()) for line in str(report_of(PASS)).splitlines()]
    assert "Forward pass: 16 tokens in 2 sequences (the first of 3 calls of about this size)" in lines
    assert "1 linear 1 x 2 x 3 2 20 ms 89% 1 G 10 MB 100 compute 50% numpy" in lines
    assert any(line.startswith("Sum of ops 45 ms; whole graph 40 ms. Compute 50 GFLOP/s, 50%") for line in lines)


def test_rounding_moves_to_the_next_unit():
    assert [units.duration(seconds) for seconds in (999.6e-6, 1.234e-6, 1234.0)] == ["1 ms", "1.23 us", "1,234 s"]


def test_an_op_at_the_ceiling_is_drawn_on_the_roof():
    root = ElementTree.fromstring(report_of(replace(PASS, ops=(PRODUCT, SUM))).roofline_svg())
    roof = root.find("{*}polyline").get("points").split()
    (ridge_x, ridge_y), discs = map(float, roof[1].split(",")), root.findall("{*}circle")
    (x1, y1), (x2, y2) = ((float(disc.get("cx")), float(disc.get("cy"))) for disc in discs[:2])
    assert y1 == pytest.approx(ridge_y, abs=0.1) and y2 > y1
    assert (x1 - ridge_x) / (ridge_x - x2) == pytest.approx(1 / 2, abs=0.01)  # intensities of 100, 10 and 0.1


def test_names_stay_text_and_the_page_needs_nothing():
    op = replace(PRODUCT, name=MARKUP, kernels=(MARKUP,))
    report = report_of(replace(PASS, ops=(op,), ceilings=replace(LIMITS, hardware=MARKUP)), title=f"{MARKUP}\x1b\ud800")
    page = Page(report.to_html().encode().decode())
    assert page.tags.count("svg") == 2 and "script" not in page.tags and not {"src", "href"} & page.attributes
    assert f"{MARKUP}\\x1b\\ud800" in page.text and "url(" not in page.text
    for drawing in report.roofline_svg(), report.timeline_svg():
        assert MARKUP in "".join(ElementTree.fromstring(drawing).itertext())


def test_many_rows_and_rows_without_flops_can_be_drawn():
    with wn.profile() as report:
        for size in range(1, 20):
            wn.tensor(np.ones(size, np.float32), device="cpu").to(dtype="float16")
    assert Page(report.to_html()).tags.count("tr") == 20 and "5 more" in report.timeline_svg()


def test_saving(tmp_path):
    report = report_of(PASS)
    for name, expected in ("a.HTML", report.to_html()), ("a.json", report.to_json()), ("a.svg", report.roofline_svg()):
        report.save(tmp_path / name)
        assert (tmp_path / name).read_text() == expected
    for path, reason in (
        (tmp_path / "a.txt", "must end in"),
        (tmp_path / "no" / "a.json", "cannot write"),
        (3, "a path"),
    ):
        with pytest.raises(wn.InputError, match=reason):
            report.save(path)
    with pytest.raises(wn.InputError, match="nothing to draw"):
        report_of().save(tmp_path / "a.svg")
    assert (tmp_path / "a.svg").read_text() == report.roofline_svg()
    with pytest.raises(wn.InputError, match="no pass 1"):
        report.timeline_svg(1)


def command(name, *arguments):
    return main(["profile", "-m", str(FOLDER / name), "--device", "cpu", *map(str, arguments)])


@pytest.mark.parametrize(
    ("name", "arguments", "titles"),
    [
        ("bert", [], ["Forward pass: 40 tokens in 1 sequence"]),
        ("vit", ["-b", 2], ["Forward pass: 34 tokens in 2 sequences"]),
        (
            "decoders/llama",
            ["-b", 2, "-l", 5],
            ["Prefill step: 10 tokens in 2 sequences, context 5", "Decode step: 2 tokens in 2 sequences, context 6"],
        ),
    ],
)
def test_the_command(name, arguments, titles, tmp_path, capsys):
    assert command(name, *arguments, "-o", tmp_path / "a.json", "-o", tmp_path / "a.html") == 0
    assert [part["title"] for part in json.loads((tmp_path / "a.json").read_text())["passes"]] == titles
    assert set(titles) <= set(capsys.readouterr().out.splitlines())
    assert Page((tmp_path / "a.html").read_text()).tags.count("section") == len(titles)


def test_the_command_quantises(capsys):
    assert command("decoders/llama", "--quantize", "int8", "-l", 2) == 0
    assert "int8 linear" in capsys.readouterr().out


def test_the_command_refuses_and_writes_nothing(tmp_path, capsys):
    assert command("bert", "-l", 41, "-o", tmp_path / "a.html") == 1
    assert "room for 40 tokens" in capsys.readouterr().err
    for arguments in ["-o", tmp_path / "a.txt"], ["-b", 2, "a text"]:
        with pytest.raises(SystemExit, match="2"):
            command("bert", *arguments)
    assert not list(tmp_path.iterdir())
