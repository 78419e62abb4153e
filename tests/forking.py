"""The check that a forked child is refused at once."""

import gc
import os
import signal

import pytest

import warpnet as wn


def assert_refused_after_a_fork(*calls):
    """In a forked child, each call raises an error that recommends spawn, and none hangs."""
    if not (child := os.fork()):
        status = 1
        try:
            gc.disable()
            signal.alarm(10)
            for call in calls:
                with pytest.raises(wn.DeviceError, match="spawn"):
                    call()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
