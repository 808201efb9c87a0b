"""Division by a small whole number, in two instructions and with no branch.

The reciprocal is the sum of two floats of one sign, so infinities and signed zeros pass. The quotient of a float by
such a number is never nearer to a tie than the error of that sum, so it is rounded correctly. Only a result next to the
subnormal range may be off in its last bit.
"""

import numpy as np

from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import Const, Expr, Op, rewrite

_LARGEST = 1 << 16


def without_divisions(value: Expr) -> Expr:
    return rewrite(value, _quotient, lambda node: bool(node.tensors))


def _quotient(node: Expr) -> Expr:
    match node:
        case Op("div", (x, Const(divisor) | Op("promote", (Const(divisor),)))) if node.dtype.carrier == F32:
            if not 2 < abs(divisor) < _LARGEST or divisor % 1 or int(divisor).bit_count() == 1:
                return node
            high = np.float32(1 / divisor)
            high = high if abs(float(high)) < abs(1 / divisor) else np.nextafter(high, np.float32(0))
            rest = Op("mul", (x, Const(1 / divisor - float(high), F32)), F32)
            return Op("fma", (x, Const(float(high), F32), rest), node.dtype)
    return node
