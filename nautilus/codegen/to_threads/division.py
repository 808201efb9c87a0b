"""Rewrites f32 divisions whose divisor is shared by many elements, so that they take few instructions and no branch.

CUDA's exact division branches for each element, and takes a slow path for each zero.
"""

import math
from collections.abc import Collection

import numpy as np

from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import Const, Expr, Op, rewrite

_LARGEST_WHOLE = 1 << 16  # below this divisor, `_by_whole_number` rounds correctly


def without_divisions(value: Expr, axes: Collection[str]) -> Expr:
    """Rewrites each division by a small whole number, or by a value that is constant along one of a thread's `axes`.

    The dividend must vary along that axis, as in `E[i, j] / Total[i]`.
    """

    def quotient(node: Expr) -> Expr:
        if not (isinstance(node, Op) and node.name == "div" and node.dtype.carrier == F32):
            return node
        x, divisor = node.args
        match divisor:
            case Const(number) | Op("promote", (Const(number),)):
                if math.frexp(abs(number))[0] == 0.5:  # NVRTC multiplies by the reciprocal of a power of two
                    return node
                if 0 < abs(number) < _LARGEST_WHOLE and number % 1 == 0:
                    return Op("fma", _by_whole_number(x, number), node.dtype)
        is_shared = not (x.free - divisor.free).isdisjoint(axes)
        return Op("divide_by_shared", node.args, node.dtype) if is_shared else node

    return rewrite(value, quotient, lambda node: bool(node.tensors))


def _by_whole_number(x: Expr, divisor: float) -> tuple[Expr, Expr, Expr]:
    """Returns the operands of a multiply-add that divides by a small whole number.

    The reciprocal is the sum of two floats of one sign, so infinities and signed zeros pass. The quotient of a float by
    such a number is never nearer to a tie than the error of that sum, so it is rounded correctly. Only a result next
    to the subnormal range may be off in its last bit.
    """
    high = np.float32(1 / divisor)
    high = high if abs(float(high)) < abs(1 / divisor) else np.nextafter(high, np.float32(0))
    return x, Const(float(high), F32), Op("mul", (x, Const(1 / divisor - float(high), F32)), F32)
