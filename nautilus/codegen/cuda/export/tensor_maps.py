"""How the launcher encodes TMA descriptors: the counterpart in C++ of runtime/tensor_maps.py."""

from collections.abc import Mapping

from nautilus.codegen.cuda.export.formulas import formula, string
from nautilus.codegen.module import TensorMap

SUPPORT = """\
// The driver's functions come through the runtime, so that a program need not link with libcuda.
inline nautilus_status driver_function(const char* name, void** function) {
  cudaDriverEntryPointQueryResult found;
  NAUTILUS_TRY(cuda(cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, &found), name));
  return found == cudaDriverEntryPointSuccess ? NAUTILUS_OK : fail(NAUTILUS_CUDA_ERROR, "the driver has no %s", name);
}

// Axes are listed fastest first. Strides are in bytes, and leave out the first axis.
inline nautilus_status tiled_map(CUtensorMap* map, const char* name, const void* address, CUtensorMapDataType type,
                                 List<Size> shape, List<Size> strides, List<cuuint32_t> box, List<cuuint32_t> steps,
                                 CUtensorMapSwizzle swizzle) {
  cuuint64_t extents[5] = {}, pitches[5] = {};
  for (size_t axis = 0; axis < shape.size(); ++axis) extents[axis] = shape.begin()[axis].value;
  for (size_t axis = 0; axis < strides.size(); ++axis) pitches[axis] = strides.begin()[axis].value;
  for (Size extent : shape) if (extent.value == 0) return NAUTILUS_OK;  // no kernel uses the map of an empty tensor
  static thread_local void* encode = nullptr;
  if (!encode) NAUTILUS_TRY(driver_function("cuTensorMapEncodeTiled", &encode));
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      map, type, cuuint32_t(shape.size()), const_cast<void*>(address), extents, pitches, box.begin(), steps.begin(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return NAUTILUS_OK;
  return fail(NAUTILUS_CUDA_ERROR, "the driver refuses the tensor map of %s, with status %d", name, int(result));
}
"""


def encoding(tensor_map: TensorMap, variable: str, address: str, spelt: Mapping[str, str]) -> str:
    """A call that fills in the CUtensorMap `variable`, and gives a status."""
    swizzle = tensor_map.swizzle
    arguments = [
        f"&{variable}",
        string(tensor_map.tensor),
        address,
        f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.element}",
        "{" + ", ".join(formula(extent, spelt) for extent in tensor_map.shape) + "}",
        "{" + ", ".join(formula(stride, spelt) for stride in tensor_map.strides) + "}",
        *("{" + ", ".join(map(str, numbers)) + "}" for numbers in zip(*tensor_map.spans, strict=True)),
        f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}",
    ]
    return f"host::tiled_map({', '.join(arguments)})"
