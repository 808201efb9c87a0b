"""The driver's `cuLaunchKernelEx` and its description of a launch, through ctypes.

It is on the path of every call. CuPy lacks the function, and that of cuda-bindings converts its arguments each time.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache

from cuda.bindings import driver

from nautilus.codegen.module import Launch, overlaps
from nautilus.runtime import gpu


class _Attribute(ctypes.Structure):
    """A CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int * 16))


class LaunchConfig(ctypes.Structure):
    """A CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_STARTS_EARLY = _Attribute(driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
_COOPERATES = _Attribute(driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 0, (1,))


def may_overlap_launches(device: int) -> bool:
    """Whether a GPU can start kernels early, and the user has not turned that off."""
    return os.environ.get("NAUTILUS_OVERLAP") != "0" and overlaps(gpu.target_at_hand(device))


def config_of(launch: Launch, blocks: int, may_overlap: bool) -> LaunchConfig:
    """Describes a launch on the default stream."""
    count = 1 if launch.is_cooperative or (may_overlap and launch.waits) else 0
    attribute = _COOPERATES if launch.is_cooperative else _STARTS_EARLY
    grid, block = (blocks, 1, 1), (launch.threads, 1, 1)
    return LaunchConfig(grid, block, launch.shared_bytes, None, ctypes.pointer(attribute), count)


@cache
def launcher() -> Callable[[object, object, object, None], int]:
    """The function launch(config, kernel, arguments, None), which takes pointers of ctypes and gives a status."""
    return gpu.libcuda().cuLaunchKernelEx  # with no types to check, a call is quickest
