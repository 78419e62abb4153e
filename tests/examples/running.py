"""Runs an example as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(script, *arguments, hide_gpu=False, **variables):
    """What the script prints, with these environment variables. It must succeed."""
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if hide_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
