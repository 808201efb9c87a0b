"""The kernels of the emulator's page do what it says."""

import numpy as np
import pages
from runtime.emulator.harness import module_of

from nautilus.runtime.emulator import emulate


def test_the_kernel_without_a_barrier_is_caught(capsys):
    pages.run_python("emulator.md")
    assert "race on shared byte" in capsys.readouterr().out


def test_each_block_of_the_cluster_gets_the_total():
    (code,) = pages.blocks("emulator.md", "cpp")
    module = module_of(code.replace("total(", "kernel("), ["X", "Y"], blocks=4, shared=8, cluster=2)
    totals = np.zeros(4, np.float32)
    emulate(module, {"X": np.float32([1, 2, 30, 40]), "Y": totals}, {})
    assert totals.tolist() == [3, 3, 70, 70]
