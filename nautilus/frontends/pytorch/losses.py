"""Keeps a cross-entropy from storing anything of the size of its logits, other than those and their gradient.

PyTorch would save the result of the log-softmax, often in f32, and its gradient would sum along the rows again. Here
the backward graph is given the logits and two numbers for each row, and the gradient of the loss is a scatter with one
element in each row, whose sum needs no pass over the row.
"""

from typing import Any

import torch

_MEAN = 1  # among the reductions of a loss


def _statistics(x: Any, dim: int) -> tuple[Any, Any]:
    """Gives the largest element of each line, and the logarithm of its sum of exp(x - largest).

    This body runs only where the translation is refused.
    """
    top = x.amax(dim, keepdim=True)
    return top.contiguous(), (x - top).exp().sum(dim, keepdim=True).log().contiguous()


torch.library.custom_op(
    "nautilus_backend::softmax_statistics",
    _statistics,
    mutates_args=(),
    schema="(Tensor x, int dim) -> (Tensor, Tensor)",
).register_fake(_statistics)
softmax_statistics = torch.ops.nautilus_backend.softmax_statistics.default


def nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total_weight: Any
) -> Any:
    """The decomposition of `aten.nll_loss_backward`, and of its form for images."""
    if x.ndim == 1:  # one sample
        rows = gradient.reshape(()), x[None], target.flatten()[:1]
        return nll_loss_backward(*rows, weight, reduction, ignore_index, total_weight)[0]
    is_counted = target != ignore_index
    classes = torch.where(is_counted, target, 0).long()
    slope = -(gradient / total_weight if reduction == _MEAN else gradient)
    slope = torch.where(is_counted, slope if weight is None else slope * weight[classes], 0)
    return torch.scatter(slope.new_zeros(x.shape), 1, classes.unsqueeze(1), slope.unsqueeze(1))
