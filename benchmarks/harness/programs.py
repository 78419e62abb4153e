"""Runs one of this package's modules in a fresh interpreter."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from benchmarks.harness.results import ROOT

# No library's start should include asking the hub for news, or compiling its own source.
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}


def run_module(module: str, *arguments: object, variables: Mapping[str, str], limit_s: float) -> Any:
    """The JSON on the last line that `module` prints, with these environment variables added."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **variables}, capture_output=True, text=True, timeout=limit_s
    )
    if done.returncode:
        print(done.stderr[-2000:], file=sys.stderr)
        reason = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"{module} ended with status {done.returncode}: {reason}")
    return json.loads(done.stdout.splitlines()[-1])
