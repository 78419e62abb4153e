"""The README and docs/: their Python runs and prints what it says, and their links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
NOT_RUN = ("owner/model", "cat.png")  # these snippets need the reader's own files


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def snippets_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def snippets(page):
    return snippets_in(text_of(page))


def run_snippets(sources, capsys):
    """The names that they leave. A comment after a `print` is its output."""
    assert sources
    names = {}
    for source in sources:
        exec(source, names)
        printed = capsys.readouterr().out.splitlines()
        assert set(re.findall(r"^print\(.*\)  # (.+)", source, re.MULTILINE)) <= set(printed)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.+)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.hub),
        pytest.param("docs/tasks.md", marks=pytest.mark.hub),
        pytest.param("docs/tools.md", marks=pytest.mark.hub),
        pytest.param("docs/profiling.md", marks=pytest.mark.hub),
        pytest.param("docs/migrating.md", marks=pytest.mark.hub),
        pytest.param("docs/speech.md", marks=pytest.mark.hub),
        "docs/api.md",
        "docs/tensors.md",
    ],
)
def test_snippets_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/data/references/weather_16k.flac", "weather.flac")
    run_snippets([snippet for snippet in snippets(page) if not any(word in snippet for word in NOT_RUN)], capsys)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", text_of(page), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
