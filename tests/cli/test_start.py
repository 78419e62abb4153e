"""Ctrl-C while the command is still importing, and the lazy package that lets it be handled."""

import subprocess
import sys

import pytest

from tests.cli.test_commands import ROOT

# Sends Ctrl-C as a module is imported. A compiled module that is starting up turns it into an ImportError.
INTERRUPT = """
import runpy, signal, sys

class Interrupt:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("interrupted") from None

signal.signal(signal.SIGINT, signal.{handler})
sys.meta_path.insert(0, Interrupt())
"""
LAUNCHERS = {
    "warpnet": "from warpnet.cli import main; sys.exit(main())",
    "python -m warpnet": "runpy.run_module('warpnet', run_name='__main__')",
}


def python(code, *arguments):
    ended = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    return ended.returncode, ended.stdout, ended.stderr


@pytest.mark.parametrize("module", ["numpy", "warpnet.cli.talk"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ctrl_c_during_imports_prints_nothing(launcher, module):
    interrupt = INTERRUPT.format(module=module, handler="default_int_handler")
    assert python(interrupt + LAUNCHERS[launcher], "--version") == (130, "", "")


def test_a_background_job_still_ignores_ctrl_c():
    status, output, _ = python(INTERRUPT.format(module="numpy", handler="SIG_IGN") + LAUNCHERS["warpnet"], "--version")
    assert (status, output[:8]) == (0, "warpnet ")


def test_every_public_name_is_there_whatever_was_imported_first():
    code = (
        "import warpnet as wn; listed = set(dir(wn)); import warpnet.graph; from warpnet import *;"
        "print(set(wn.__all__) - (listed & set(globals())), callable(wn.graph), callable(graph))"
    )
    assert python(code) == (0, "set() True True\n", "")


def test_an_encoder_imports_nothing_that_only_generation_or_images_need():
    code = (
        "import sys, warpnet as wn; wn.load('tests/data/tiny/bert', 'cpu').embed([2, 5, 3]);"
        "print([name for name in sys.argv[1:] if f'warpnet.{name}' in sys.modules])"
    )
    unused = [
        "engine",
        "backends.native.other_ops",
        "backends.numpy.steps",
        "core.sampling",
        "core.recurrence",
        "core.ops.sample",
        "core.ops.speculate",
        "models.decoder",
        "models.images",
        "tasks.media.pixels",
    ]
    assert python(code, *unused) == (0, "[]\n", "")
