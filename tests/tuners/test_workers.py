"""Worker processes crash, hang and start again, and never run the user's script."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tuners.hosts import Host

from nautilus.errors import CompilerBug, LimitError
from nautilus.tuners.measure.workers import RemoteError, Worker, WorkerLost, WorkerTimeout


@pytest.fixture
def worker():
    worker = Worker(Host)
    yield worker
    worker.close()


def test_errors_cross_over_and_the_object_lives_on(worker):
    assert worker.call(60, Host.count) == 1
    with pytest.raises(LimitError) as limit:
        worker.call(60, Host.throw, LimitError("too large", hint="less", needed=3, limit=2))
    assert (limit.value.hint, limit.value.needed) == ("less", 3)
    with pytest.raises(CompilerBug, match="a bug"):
        worker.call(60, Host.throw, CompilerBug("a bug"))
    with pytest.raises(RemoteError, match="KeyError: 'k'"):
        worker.call(60, Host.throw, KeyError("k"))
    assert worker.call(60, Host.count) == 2


def test_after_a_crash_or_a_hang_there_is_a_new_process(worker):
    with pytest.raises(WorkerLost, match="status 7: last words"):
        worker.call(60, Host.die)
    assert worker.call(60, Host.count) == 1
    with pytest.raises(WorkerTimeout):
        worker.call(0.05, Host.hang)
    worker.close()
    with pytest.raises(WorkerLost, match="has ended"):
        worker.call(60, Host.count)


def test_a_script_needs_no_main_guard_and_a_hung_worker_dies_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path[:0] = {sys.path!r}\n"
        "from tuners.hosts import Host\n"
        "from nautilus.tuners.measure.workers import Worker\n"
        "worker = Worker(Host)\n"
        "print(worker.call(60, Host.pid), flush=True)\n"
        "worker.call(600, Host.hang)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        pid = int(parent.stdout.readline())
        parent.send_signal(signal.SIGKILL)
        assert parent.stdout.read() == ""
    assert pid not in (parent.pid, os.getpid())
    for _ in range(600):
        if not is_running(pid):
            break
        time.sleep(0.05)
    assert not is_running(pid)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
