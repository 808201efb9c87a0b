"""Searches on several machines: no result is lost with one, and different cards are never compared."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import pytest
from tuners.cards import ClusterCard, X, cluster_card, factor

import nautilus
from nautilus.api import tuning
from nautilus.api.arguments import Arguments
from nautilus.targets import DEFAULT_TARGET, TARGETS
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure import ray_cluster
from nautilus.tuners.measure.workers import LocalProcess, MachineLost, WorkerPool

pytestmark = pytest.mark.usefixtures("empty_records")
with_ray = pytest.mark.skipif(not os.environ.get("NAUTILUS_TEST_RAY"), reason="set NAUTILUS_TEST_RAY=1; needs Ray")


class Mortal(LocalProcess):
    """Its machine goes away in the middle of that call of a method."""

    def __init__(self, method, call):
        super().__init__()
        self.method, self.left = method, call

    def exchange(self, message, timeout):
        self.left -= bytes([len(self.method)]) + self.method.encode() in message[:30]
        if self.left <= 0:
            raise MachineLost("the node died")
        return super().exchange(message, timeout)


def search(kernel, workers="ray", progress=None):
    return tuning.tune(kernel._variants, Arguments({"N": X.size}), "random", Budget(20), 0, progress, workers=workers)


@pytest.fixture
def worker_pool(monkeypatch):
    def hire(compiling, measuring):
        monkeypatch.setattr(
            tuning, "ray_pool", lambda *_: nullcontext(WorkerPool(compiling, measuring, DEFAULT_TARGET))
        )

    return hire


def test_the_work_of_a_lost_machine_is_done_elsewhere(on_card, worker_pool):
    worker_pool([partial(Mortal, "compile", 2)], [partial(Mortal, "load", 1), LocalProcess])
    result = search(on_card("cpu", "32, 36, 40, 44", {}))
    assert sorted(round(trial.seconds * 1e6) for trial in result.history) == [32, 36, 40, 44]
    assert (factor(result.schedule), result.failures, result.spread) == (32, {}, 0)
    assert "1 building worker lost, first: the node died" in result.notes
    assert "1 measuring worker lost, first: the node died" in result.notes


def test_with_the_last_card_the_search_ends_and_can_be_resumed(on_card, worker_pool):
    kernel = on_card("cpu", "32, 36, 40, 44", {})
    worker_pool([], [partial(Mortal, "time", 3)])
    first = search(kernel)
    assert (first.trials, first.interrupted, kernel.schedule(X)) == (2, False, first.schedule)
    assert any(note.startswith("no card is left") for note in first.notes)
    assert "resumed an interrupted search, with its 2 measurements" in search(kernel, None).notes


def test_a_wrong_address_and_a_missing_ray_are_explained(monkeypatch):
    kernel = nautilus.parse("def f(X: f32[N]) -> Y: f32[N] { Y[i] = X[i] }")
    for address in ("rey", "ray://", 3):
        with pytest.raises(nautilus.ArgumentError, match=r"workers cannot be .*\n.*ray://HOST:PORT"):
            search(kernel, address)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(nautilus.DeviceError, match="workers need Ray"):
        search(kernel)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


NODES = """
import sys
from ray.cluster_utils import Cluster

cluster, small = Cluster(), {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 100 << 20}
ray_cluster.add_node(num_gpus=1, include_dashboard=False, ray_client_server_port=int(sys.argv[1]), **small)
second = ray_cluster.add_node(num_gpus=2, **small)
print("ready", flush=True)
if sys.stdin.readline():
    ray_cluster.remove_node(second, allow_graceful=False)
    print("killed", flush=True)
    sys.stdin.read()
ray_cluster.shutdown()
"""


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """On loopback. Its GPUs are only counts, for the cards are emulated. Gives its address, and what kills a node."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    for name, value in (ray_cluster.private_environment(tmp_path) | token).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    port, pipes = free_port(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NODES, str(port)], **pipes) as nodes:

        @cache
        def kill_second():
            print(file=nodes.stdin, flush=True)
            assert "killed\n" in nodes.stdout

        assert "ready\n" in nodes.stdout
        yield f"ray://127.0.0.1:{port}", kill_second
        nodes.communicate()


@with_ray
def test_on_a_real_cluster_a_node_dies_and_another_kind_of_card_is_left_out(on_card, two_nodes, monkeypatch):
    address, kill_second = two_nodes
    sizes = [32, 36, 40, 44, 48, 52, 56, 60, 64, 68]
    kernel = on_card("cpu", ", ".join(map(str, sizes)), {})
    kernel._variants.options = replace(kernel._variants.options, device="auto")
    monkeypatch.setattr(ray_cluster, "identify", cluster_card)
    monkeypatch.setattr(tuning, "partial", lambda *_: partial(ClusterCard, {36: "crash"}))

    result = search(kernel, address, lambda progress: progress.trials >= 2 and kill_second())

    assert "the cluster gave 2 cores and 2 x Usual" in result.notes
    assert "1 x Other left out: timings of different kinds of card do not compare" in result.notes
    assert any("worker lost" in note for note in result.notes)
    assert sorted(round(t.seconds * 1e6) for t in result.history if t.outcome.seconds) == sorted({*sizes} - {36})
    assert (factor(result.schedule), result.card, result.failures) == (32, "Usual", {"crashed": 1})

    kernel._variants.options = replace(kernel._variants.options, target=TARGETS["sm_80"])
    with pytest.raises(nautilus.DeviceError, match=r"no GPU of the target sm_80\n.*sm_90a \(Usual\)"):
        search(kernel, address)


ALONE = """
import os, nautilus
from nautilus.api import tuning
from nautilus.api.arguments import Arguments
from nautilus.tuners.budget import Budget

home = os.environ.get("HOME")
kernel = nautilus.parse("def f(X: f32[N]) -> Y: f32[N] { Y[i] = X[i] }", device="cpu")
for _ in range(2):
    print(*tuning.tune(kernel._variants, Arguments({"N": 1000}), "guided", Budget(4), 0, None, workers="ray").notes)
assert os.environ.get("HOME") == home
"""


@with_ray
def test_ray_alone_starts_a_cluster_on_this_machine_for_each_search(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    printed = subprocess.run([sys.executable, "-c", ALONE], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.count("the cluster gave") == printed.count("matches the reference") == 2


UNDER_UV = """
import os, sys
from nautilus.tuners.measure import ray_cluster

with ray_cluster._connected("ray") as ray:
    assert not ray.get_runtime_context().runtime_env, ray.get_runtime_context().runtime_env
    assert ray.get(ray.remote(lambda: (sys.prefix, os.getcwd())).remote()) == (sys.prefix, os.getcwd())
"""


@with_ray
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_under_uv_run_the_workers_use_this_folder_and_this_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (tmp_path / "main.py").write_text(UNDER_UV)
    command = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "main.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
