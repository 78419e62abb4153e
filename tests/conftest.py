"""The `device` fixture, the rule for tests that need a GPU, Ctrl-C, and Hypothesis's settings."""

import signal
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

import warpnet as wn
from warpnet.backends import get_backend

# The same examples on every run. `--hypothesis-profile=thorough` tries many more, and different ones each time.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=300)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests, rather than skip them, without a GPU")
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the stored lists of kernel launches")


@cache
def _why_no_gpu():
    try:
        get_backend("cuda")
    except wn.DeviceError as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Asks for the GPU only here, so that collecting tests and running CPU ones start no CUDA."""
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu: {reason}", pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def _hear_ctrl_c():
    """A shell starts background jobs with Ctrl-C ignored, which the tests and their children would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device's name in turn. Its scope lets fixtures of any scope use it."""
    return request.param
