"""Splits dropout into a seed, which PyTorch draws, and a pure function of that seed, which kernels compute.

The seed comes from the generator of the tensor's device and stays there. So `torch.manual_seed` decides it, and each
replay of a CUDA graph gets a new one. A backward graph is given the seed, and computes the mask again.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE

aten = torch.ops.aten

_SEEDS = 2**63 - 1  # the most that `randint` can choose among
_SEED_STEP = 2  # elements between seeds, which are then all aligned to 16 bytes: equal layers share their code
_UNIFORM = "def draw(Seed: i64[]) -> Y: f32[N] { Y[i] = uniform(Seed, i) }"


def _draw(seed: Any, size: Sequence[int]) -> Any:
    """Gives `uniform(seed, position)` for each position in row-major order.

    This body runs only where the translation is refused. It gives the same bits, for the other graph may not be.
    """
    result = seed.new_empty(size, dtype=torch.float32)
    kernel = _kernel(seed.is_cuda, is_dynamic=result.numel() <= MAX_DYNAMIC_SIZE)
    kernel.given(N=result.numel())(seed, out=(result.view(-1),))
    return result


_uniform = torch.library.custom_op(
    "nautilus_backend::uniform", _draw, mutates_args=(), schema="(Tensor seed, SymInt[] size) -> Tensor"
)
_uniform.register_fake(lambda seed, size: seed.new_empty(size, dtype=torch.float32))


@cache
def _kernel(is_cuda: bool, is_dynamic: bool) -> Any:
    from nautilus.api.loading import parse  # a graph from the cache needs no compiler

    return parse(_UNIFORM, device="gpu" if is_cuda else "cpu", dynamic=["N"] if is_dynamic else [])


def native_dropout(x: Any, p: float, train: bool | None) -> Any:
    """The decomposition of `aten.native_dropout`. As in eager, a NaN that is dropped stays a NaN."""
    if train is False or not x.is_floating_point() or x.device.type not in ("cpu", "cuda"):
        return NotImplemented
    kept = _uniform(torch.randint(_SEEDS, (), device=x.device), x.shape) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def draw_seeds_together(module: Any) -> list[Any]:
    """Has one step draw all the seeds of a graph on each device, so that none stands between two kernels.

    Returns the nodes that hold seeds. A backward graph never draws them again, even inside a checkpoint.
    """
    graph, by_device = module.graph, defaultdict(list)
    for node in graph.nodes:
        if node.target is torch.ops.nautilus_backend.uniform.default and node.args[0].target is aten.randint.default:
            by_device[node.args[0].meta["val"].device].append(node.args[0])
    found = []
    for device, seeds in by_device.items():
        example, count = seeds[0].meta["val"], _SEED_STEP * len(seeds)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            drawn = graph.call_function(aten.randint.default, (_SEEDS, [count]), {"device": device})
        drawn.meta.update(val=example.new_empty(count), nautilus_name="seeds", recompute=CheckpointPolicy.MUST_SAVE)
        for at, seed in enumerate(seeds):
            with graph.inserting_before(seed):
                own = graph.call_function(aten.select.int, (drawn, 0, _SEED_STEP * at))
            own.meta["val"] = drawn.meta["val"][_SEED_STEP * at]
            seed.replace_all_uses_with(own)
            graph.erase_node(seed)
        found.append(drawn)
    if found:
        module.recompile()
    return found
