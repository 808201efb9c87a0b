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

#: The number for the weight of query i and key j in attention. The four that share a call of Philox are 8 apart along
#: each axis, for a thread of a tensor-core product holds those four, whether or not the scores are transposed.
WEIGHT_DRAW = (
    "uniform(seed, head, ((i // 16 * 8 + i % 8) * 1073741824 + j // 16 * 8 + j % 8) * 4 + i // 8 % 2 * 2 + j // 8 % 2)"
)
_OF_WEIGHTS = f"def draw(seed: i64[]) -> Y: f32[N, S, L] {{ Y[head, i, j] = {WEIGHT_DRAW} }}"


def _draw(seed: Any, size: Sequence[int]) -> Any:
    """Gives `uniform(seed, position)` for each position in row-major order.

    This body runs only where the translation is refused. It gives the same bits, for the other graph may not be.
    """
    result = seed.new_empty(size, dtype=torch.float32)
    kernel = _kernel(_UNIFORM, seed.is_cuda, ("N",) if result.numel() <= MAX_DYNAMIC_SIZE else ())
    kernel.given(N=result.numel())(seed, out=(result.view(-1),))
    return result


_uniform = torch.library.custom_op(
    "nautilus_backend::uniform", _draw, mutates_args=(), schema="(Tensor seed, SymInt[] size) -> Tensor"
)
_uniform.register_fake(lambda seed, size: seed.new_empty(size, dtype=torch.float32))


def draw_for_weights(seed: Any, size: Sequence[int]) -> Any:
    """Gives `WEIGHT_DRAW` for [batch, heads, queries, keys], where the translation of attention is refused."""
    result = seed.new_empty(size, dtype=torch.float32)
    kernel = _kernel(_OF_WEIGHTS, seed.is_cuda, ("N", "S", "L"))
    kernel.given(N=size[0] * size[1], S=size[2], L=size[3])(seed, out=(result.flatten(0, 1),))
    return result


def new_seed(device: Any) -> Any:
    """Draws a seed from a device's generator."""
    return torch.randint(_SEEDS, (), device=device)


@cache
def _kernel(source: str, is_cuda: bool, dynamic: tuple[str, ...]) -> Any:
    from nautilus.api.loading import parse  # a graph from the cache needs no compiler

    return parse(source, device="gpu" if is_cuda else "cpu", dynamic=dynamic)


def native_dropout(x: Any, p: float, train: bool | None) -> Any:
    """The decomposition of `aten.native_dropout`. As in eager, a NaN that is dropped stays a NaN."""
    if train is False or not x.is_floating_point() or x.device.type not in ("cpu", "cuda"):
        return NotImplemented
    kept = _uniform(new_seed(x.device), x.shape) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _is_seed(node: Any) -> bool:
    """Whether one of our operators takes a node as its seed. Inside a checkpoint, an alias stands between the two."""

    def takes_it(user: Any) -> bool:
        if getattr(user.target, "namespace", None) != "nautilus_backend":
            return user.target is aten.alias.default and _is_seed(user)
        pairs = zip(user.args, user.target._schema.arguments, strict=False)
        return any(x is node and parameter.name == "seed" for x, parameter in pairs)

    return any(map(takes_it, node.users))


def draw_seeds_together(module: Any) -> list[Any]:
    """Has one step draw all the seeds of a graph on each device, so that none stands between two kernels.

    Returns the nodes that hold seeds. A backward graph never draws them again, even inside a checkpoint.
    """
    graph, by_device = module.graph, defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.randint.default):
        if _is_seed(node):
            by_device[node.meta["val"].device].append(node)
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
