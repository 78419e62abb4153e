"""Every public name has a docstring and a place in docs/api.md, and every page a place in the README."""

import inspect
import re

import warpnet as wn
from tests.docs.test_pages import PAGES, text_of
from warpnet.graph import Graph
from warpnet.profiler import Ceilings, OpProfile, Pass, Report
from warpnet.tasks.generate.replies import Stream

EXPORTED = {f"{it.__name__}.{name}": getattr(it, name) for it in (wn, wn.ops, wn.nn) for name in it.__all__}
RETURNED = {kind.__name__: kind for kind in (Graph, Stream, Report, Pass, OpProfile, Ceilings)}


def members(kind):
    """The public methods and properties that WarpNet gives a class."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if base.__module__.startswith("warpnet") and not name.startswith("_")
        if inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)
    }


def test_every_public_name_has_a_docstring():
    public = EXPORTED | RETURNED
    lacking = [name for name, value in public.items() if not value.__doc__ or value.__doc__.startswith(f"{name}(")]
    for owner, kind in public.items():
        if inspect.isclass(kind):
            lacking += [f"{owner}.{name}" for name in members(kind) if not inspect.getdoc(getattr(kind, name))]
    assert lacking == []


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(?:wn\.)?(\w+)[`(]", text_of("docs/api.md")))
    assert {*(name.rpartition(".")[2] for name in EXPORTED), *members(wn.Model)} <= listed
    assert {*members(wn.Tensor), *members(wn.nn.Module)} <= listed


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.+?\]\((docs/[^#]+?)\)", text_of("README.md"), re.MULTILINE)) == set(PAGES[1:])
