"""A child that is forked while another thread is at work can use and compile kernels."""

import subprocess
import sys

import pytest

SCRIPT = """
import faulthandler, os, sys, threading, time
import numpy as np
import nautilus

TEXT = "def matmul(A: T[M, K], B: T[K, N]) -> C: T[M, N] { C[i, j] = sum(A[i, k] * B[k, j] for k) }"
ones = np.ones((8, 8), np.float32)


def kernel(**options):
    return nautilus.parse(TEXT, **options)


def use_in_child():
    faulthandler.dump_traceback_later(120, exit=True)
    assert (kernel()(ones, ones) == 8).all()
    assert kernel().given(M=8, N=8, K=os.getpid() % 64 + 1, T="f32").explain().kernels[0].registers


def keep_working():
    while not is_done.is_set():
        WORK


is_done = threading.Event()
PREPARE
(thread := threading.Thread(target=keep_working)).start()
time.sleep(0.2)
if not (child := os.fork()):
    use_in_child()
    os._exit(0)
is_done.set()
assert os.waitpid(child, 0)[1] == 0
thread.join()
"""
LARGE = "given(M=1024, N=1024, K=1024, T='bf16')"


@pytest.mark.parametrize(
    ("prepare", "work"),
    [
        ("", "kernel()"),
        ("kernel()(ones, ones)", f"kernel().{LARGE}.source()"),
        (f"(k := kernel().{LARGE}).source()", "k.emit('ptx')"),
        ("(k := kernel(device='cpu'))(a := np.ones((96, 96), np.float32), a)", "k(a, a)"),
    ],
    ids=["importing", "scheduling", "in NVRTC", "emulating"],
)
def test_the_child_works(prepare, work):
    script = SCRIPT.replace("PREPARE", prepare).replace("WORK", work)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


GIVING_WAY = """
import os, threading
from nautilus.forks import delaying_forks, let_forks_pass

began, forked, steps = threading.Event(), threading.Event(), []

@delaying_forks()
def work():
    with delaying_forks():
        began.set()
        for step in range(20):
            forked.wait(0.01)
            let_forks_pass()
            steps.append(step)
    while not forked.wait(0.01):
        let_forks_pass()

threading.Thread(target=work).start()
began.wait()
with delaying_forks():
    child = os.fork()
if not child:
    os._exit(len(steps))
forked.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_long_work_lets_a_fork_pass_but_not_from_inside_other_work():
    done = subprocess.run([sys.executable, "-c", GIVING_WAY], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("20\n", "")
