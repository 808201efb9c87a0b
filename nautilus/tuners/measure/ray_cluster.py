"""Compiling and measuring on a Ray cluster.

Each core and each GPU gets an actor, which only passes messages to a worker process of its own. So a candidate that
kills its worker is told apart from a machine that goes away: the first is a failure, and the second is tried elsewhere.
"""

import logging
import os
import pickle
import re
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from itertools import zip_longest
from pathlib import Path
from typing import Any

from nautilus.errors import ArgumentError, DeviceError, NautilusError
from nautilus.lang.ir.builtins import count
from nautilus.runtime.cache import cache_dir
from nautilus.runtime.gpu import target_at_hand
from nautilus.targets import Target
from nautilus.tuners.measure.workers import LocalProcess, MachineLost, WorkerLost, WorkerPool

_FIRST_WAIT, _NEXT_WAIT = 90.0, 15.0  # seconds for the first actor to start, and for each of the others
_SLACK = 60.0  # seconds beyond a call's own limit, which its actor enforces, after which the actor counts as lost
_CORES_PER_GPU = 16  # more would outrun it


def check_address(address: object) -> str:
    """Refuses a value of `workers` that is neither `ray` nor a `ray://` address."""
    if not (isinstance(address, str) and re.fullmatch(r"ray(://.+)?", address, re.DOTALL)):
        hint = "use ray://HOST:PORT for a cluster, or ray for all the GPUs of this machine"
        raise ArgumentError(f"workers cannot be {address!r}", hint=hint)
    return address


def identify() -> Target:
    """Returns the target of an actor's GPU, which is the only one that Ray shows it."""
    return target_at_hand(0)


@contextmanager
def ray_pool(address: str, target: Target | None, most_cores: float) -> Iterator[WorkerPool]:
    """Connects to Ray, and yields a pool of its cores and GPUs.

    The GPUs are all of one kind, which has `target`'s instructions. With no target, the pool only compiles.
    """
    with ExitStack() as stack:
        ray = stack.enter_context(_connected(address))
        nodes = [(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]

        def start_actors(resource: str, most: float, **needs: int) -> list[Any]:
            """Starts an actor for each unit of a resource, on the nodes in turns, so that no node has them all."""
            slots = zip_longest(*([name] * int(resources.get(resource, 0)) for name, resources in nodes))
            places = [name for turn in slots for name in turn if name]
            pin = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
            relay = ray.remote(Relay)
            actors = [
                relay.options(scheduling_strategy=pin(name, soft=False), max_concurrency=3, **needs).remote()
                for name in places[: int(min(most, len(places)))]
            ]
            stack.callback(_kill_actors, ray, actors)
            return actors

        gpus = start_actors("GPU", float("inf"), num_cpus=0, num_gpus=1) if target else []
        cores = start_actors("CPU", min(most_cores, _CORES_PER_GPU * max(len(gpus), 1)), num_cpus=1)
        ready, faults = _handshakes(ray, {**dict.fromkeys(cores), **dict.fromkeys(gpus, identify)})
        notes = [f"{count(n, 'worker')} of the cluster left out: {why}" for why, n in Counter(faults).items()]
        found = {actor: card for actor in gpus if (card := ready.get(actor))}
        if not ready or (gpus and not found):
            raise DeviceError(f"no {'GPU' if ready else 'worker'} of the cluster can be used", hint="\n  ".join(notes))
        chosen = _one_kind(list(found.values()), target) if target and found else None
        for name, n in Counter(card.card for card in found.values() if card != chosen).items():
            notes.append(f"{n} x {name} left out: timings of different kinds of card do not compare")
        _kill_actors(ray, [actor for actor in gpus if actor not in found or found[actor] != chosen])
        compiling = [partial(_RelayedProcess, ray, actor) for actor in cores if actor in ready]
        measuring = [partial(_RelayedProcess, ray, actor) for actor, card in found.items() if card == chosen]
        used = count(len(compiling), "core") + (f" and {len(measuring)} x {chosen.card}" if chosen else "")
        yield WorkerPool(compiling, measuring, chosen, (f"the cluster gave {used}", *notes))


def _one_kind(gpus: list[Target], target: Target) -> Target:
    """Picks the kind of GPU that calls here will run on, if the cluster has it; else the commonest."""
    fitting = Counter(card for card in gpus if card.name == target.name)
    if not fitting:
        kinds = ", ".join(sorted({f"{card.name} ({card.card})" for card in gpus}))
        raise DeviceError(f"the cluster has no GPU of the target {target.name}", hint=f"choose the target: {kinds}")
    return max(fitting, key=lambda card: (card.card == target.card, fitting[card], card.card))


def _handshakes(
    ray: Any, actors: Mapping[Any, Callable[[], Target] | None]
) -> tuple[dict[Any, Target | None], list[str]]:
    """Waits for the actors to start.

    Returns those that can work, each with its GPU, and what is wrong with the others.
    """
    waiting = {actor.handshake.remote(pickle.dumps(ask)): actor for actor, ask in actors.items()}
    ready, faults = dict[Any, Target | None](), list[str]()
    while waiting and (done := ray.wait(list(waiting), timeout=_NEXT_WAIT if ready else _FIRST_WAIT)[0]):
        actor = waiting.pop(done[0])
        try:
            theirs, answer = ray.get(done[0])
        except Exception as error:
            faults.append(f"it did not start, as when its node lacks Nautilus ({_last_line(error)})")
            continue
        if theirs != _version():
            faults.append(f"it has Nautilus {theirs}, and this machine {_version()}")
        elif isinstance(card := pickle.loads(answer), NautilusError):
            faults.append(card.message)
        else:
            ready[actor] = card
    _kill_actors(ray, list(waiting.values()))
    return ready, faults + ["it is busy with other work"] * len(waiting)


def _version() -> str:
    try:
        return version("nautilus-compiler")
    except PackageNotFoundError:
        return "from a checkout"


def _kill_actors(ray: Any, actors: list[Any]) -> None:
    for actor in actors:
        with suppress(Exception):  # the cluster may have gone
            ray.kill(actor)


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Connects to Ray, or starts it on this machine. A connection that the user has made is used, and left open."""
    try:
        ray = import_module("ray")
    except ImportError:
        raise DeviceError("workers need Ray", hint="install the extra: pip install '.[ray]' in the checkout") from None
    if ray.is_initialized():
        if address != "ray":
            raise ArgumentError("this process is already connected to Ray", hint='use workers="ray" for that cluster')
        yield ray
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            if address == "ray" and not os.environ.get("RAY_ADDRESS"):
                _start_here(ray, Path(_home().name), quiet)
            else:
                ray.init(None if address == "ray" else address, **quiet)
        except Exception as error:
            raise DeviceError(f"cannot reach Ray at {address}: {_last_line(error)}") from error
        yield ray


def private_environment(home: Path) -> dict[str, str]:
    """Returns the environment for a local cluster that listens on loopback and contacts no other host.

    Even with its usage statistics off, Ray asks the clouds' metadata servers where it runs, unless it finds a
    launcher's file in the home folder; and it reports that they are off, unless it has no address to report to. Under
    `uv run`, it would also upload the working folder, and install the project again for its workers.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "NAUTILUS_CACHE": str(cache_dir()),  # these two would move with the home folder
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
    }


@cache
def _home() -> "tempfile.TemporaryDirectory[str]":
    """Returns Ray's home folder, which is the same throughout this process.

    Ray keeps its token there, and goes on using the first that it has read.
    """
    return tempfile.TemporaryDirectory(prefix="nautilus-ray-")


def _start_here(ray: Any, home: Path, options: Mapping[str, object]) -> None:
    """Starts Ray on this machine.

    Its processes inherit this one's environment, which is put back once they have started.
    """
    constants = vars(import_module("ray._private.ray_constants"))  # they were read from the environment at its import
    switched_off = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    with _overridden(os.environ, private_environment(home)), _overridden(constants, switched_off):
        ray.init("local", include_dashboard=False, object_store_memory=256 << 20, **options)


@contextmanager
def _overridden(settings: MutableMapping[str, Any], values: Mapping[str, object]) -> Iterator[None]:
    """Changes some settings for the length of a block."""
    before = {name: settings[name] for name in values if name in settings}
    settings.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del settings[name]
        settings.update(before)


class Relay:
    """The Ray actor, which passes messages to worker processes. Those that it has started end when it does."""

    def __init__(self) -> None:
        self._processes: dict[str, LocalProcess] = {}

    def handshake(self, ask: bytes) -> tuple[str, bytes]:
        try:
            identify = pickle.loads(ask)
            return _version(), pickle.dumps(identify and identify())
        except NautilusError as error:
            return _version(), pickle.dumps(error)

    def exchange(self, name: str, message: bytes, timeout: float) -> bytes | WorkerLost:
        if name not in self._processes:
            self._processes[name] = LocalProcess()
        try:
            return self._processes[name].exchange(message, timeout)
        except WorkerLost as error:
            return error

    def end(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            process.end()


class _RelayedProcess:
    """A Process on another machine, reached through a Relay."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor, self._name = ray, actor, uuid.uuid4().hex

    def exchange(self, message: bytes, timeout: float) -> bytes:
        try:
            reply = self._ray.get(self._actor.exchange.remote(self._name, message, timeout), timeout=timeout + _SLACK)
        except Exception as error:
            raise MachineLost(_last_line(error)) from None
        if isinstance(reply, WorkerLost):
            raise reply
        return bytes(reply)

    def end(self) -> None:
        with suppress(Exception):
            self._actor.end.remote(self._name)
