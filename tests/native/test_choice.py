"""How long a choice of kernels holds."""

from contextvars import copy_context

import warpnet as wn
from warpnet.core.kernels import KERNEL_CHOICE, KernelChoice


def test_a_bare_call_chooses_for_the_cpu_until_the_next():
    def choose():
        wn.use_kernels("numpy")
        assert KERNEL_CHOICE.get() == KernelChoice(cpu="numpy")
        with wn.use_kernels("avx2"):
            assert KERNEL_CHOICE.get().cpu == "avx2"
        assert KERNEL_CHOICE.get() == KernelChoice(cpu="numpy")
        wn.use_kernels("auto")
        assert KERNEL_CHOICE.get() == KernelChoice()

    copy_context().run(choose)


def test_a_gpus_choice_holds_only_inside_its_block():
    blocks = [wn.use_kernels("portable"), wn.use_kernels(dependent_launch=False)]
    for block in blocks:
        assert KERNEL_CHOICE.get() == KernelChoice()
        with block:
            assert not KERNEL_CHOICE.get().dependent_launch
    assert wn.use_kernels("portable")(KERNEL_CHOICE.get)() == KernelChoice(hopper=False, dependent_launch=False)
    assert KERNEL_CHOICE.get() == KernelChoice()
