"""`warpnet`, changed from outside for a test: `python -m tests.serve.rigged RIGS GATE ARGUMENTS`.

Models stand still while the file GATE exists, and a decoder's steps are slow enough to interrupt. Among the RIGS,
"emulated" makes "cuda" an emulated card, "twin" makes it a second CPU, and "nvml" makes NVML report a card. With
"stuck template", rendering a chat computes for ever. With "held compiler", GATE holds grammars, not steps.
"""

import os
import sys
import time
from types import SimpleNamespace

import pynvml

from tests.emulated.device import EmulatedDevice
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.numpy.backend import CpuBackend
from warpnet.cli import main
from warpnet.engine import Engine
from warpnet.errors import DeviceError
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.structured.constraint import Compiler
from warpnet.tasks.text.chat import ChatTemplate


class Twin(CpuBackend):
    name = "cuda:0"


def refuse(index):
    raise DeviceError(f"cuda:{index} is broken")


def hold(owner, name, gate, seconds):
    usual = getattr(owner, name)

    def held(*arguments):
        time.sleep(seconds)
        while os.path.exists(gate):
            time.sleep(0.005)
        return usual(*arguments)

    setattr(owner, name, held)


def compute_for_ever(*_, **__):
    while True:
        pass


def report_a_card():
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Count": 1,
        "HandleByIndex": "handle",
        "Name": "Test card",
        "Temperature": 61,
        "PowerUsage": 312_000,
        "EnforcedPowerLimit": 700_000,
        "MemoryInfo": SimpleNamespace(used=12 << 30, total=80 << 30),
    }
    pynvml.nvmlInit, pynvml.nvmlDeviceGetUtilizationRates = lambda: None, unsupported
    for name, answer in answers.items():
        setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)


if __name__ == "__main__":
    rigs, gate, *arguments = sys.argv[1:]
    hold(TextEncoder, "run", gate, 0)
    if "held compiler" in rigs:
        hold(Compiler, "compile", gate, 0)
    else:
        hold(Engine, "_start", gate, 0.01)
    if "emulated" in rigs or "twin" in rigs:
        probe._opened[0] = Twin() if "twin" in rigs else CudaBackend(EmulatedDevice(), 132, hopper=True)
        probe.gpu_present, probe.gpus, probe._open = lambda: True, lambda: [{}, {}], refuse
    if "stuck template" in rigs:
        ChatTemplate.render = compute_for_ever
    if "nvml" in rigs:
        report_a_card()
    sys.exit(main(arguments))
