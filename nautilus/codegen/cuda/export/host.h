#define NAUTILUS_TRY(...) do { if (const nautilus_status status = (__VA_ARGS__)) return status; } while (false)

template <class T> using List = std::initializer_list<T>;

thread_local char message[512];

inline nautilus_status fail(nautilus_status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return status;
}

inline nautilus_status cuda(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return NAUTILUS_OK;
  const bool is_code = error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
  return fail(is_code ? NAUTILUS_WRONG_DEVICE : NAUTILUS_CUDA_ERROR, "%s failed: %s", action, cudaGetErrorString(error));
}

// An integer computed from sizes. Once it has passed 2^61 it is lost, and so is all that is computed from it.
struct Size {
  long long value;
  bool lost;
  Size(long long value = 0, bool lost = false) : value(lost ? 0 : value), lost(lost) {}
};

inline bool either(Size a, Size b) { return a.lost || b.lost; }
inline bool is_huge(double x) { return std::fabs(x) > 2.3e18; }
inline Size operator+(Size a, Size b) { return either(a, b) || is_huge(double(a.value) + b.value) ? Size(0, true) : a.value + b.value; }
inline Size operator-(Size a, Size b) { return either(a, b) || is_huge(double(a.value) - b.value) ? Size(0, true) : a.value - b.value; }
inline Size operator*(Size a, Size b) {
  if ((!a.lost && !a.value) || (!b.lost && !b.value)) return 0;  // an empty tensor, however long its other axes
  return either(a, b) || is_huge(double(a.value) * b.value) ? Size(0, true) : a.value * b.value;
}
inline Size neg(Size a) { return 0 - a; }
inline Size abs(Size a) { return a.value < 0 ? neg(a) : a; }
inline Size not_(Size a) { return {!a.value, a.lost}; }
inline Size select(Size condition, Size a, Size b) { return condition.lost ? condition : condition.value ? a : b; }
#define NAUTILUS_BINARY(name, result) \
  inline Size name(Size x, Size y) { const long long a = x.value, b = y.value; return Size(result, either(x, y)); }
NAUTILUS_BINARY(floordiv, b ? a / b - (a % b && (a < 0) != (b < 0)) : 0)
NAUTILUS_BINARY(mod, b ? a % b + (a % b && (a < 0) != (b < 0) ? b : 0) : 0)
NAUTILUS_BINARY(min, a < b ? a : b) NAUTILUS_BINARY(max, a > b ? a : b)
NAUTILUS_BINARY(lt, a < b) NAUTILUS_BINARY(le, a <= b) NAUTILUS_BINARY(eq, a == b)
NAUTILUS_BINARY(gt, a > b) NAUTILUS_BINARY(ge, a >= b) NAUTILUS_BINARY(ne, a != b)
NAUTILUS_BINARY(and_, a && b) NAUTILUS_BINARY(or_, a || b)
NAUTILUS_BINARY(bitand_, a & b) NAUTILUS_BINARY(bitor_, a | b) NAUTILUS_BINARY(bitxor, a ^ b)

inline nautilus_status check_size(const char* name, long long size) {
  if (0 <= size && size <= INT32_MAX) return NAUTILUS_OK;
  return fail(NAUTILUS_BAD_SIZE, "the size %s must be from 0 to 2^31 - 1, but it is %lld", name, size);
}

inline nautilus_status check_limit(Size holds, const char* text) {
  return holds.value ? NAUTILUS_OK : fail(NAUTILUS_BAD_SIZE, "this export serves only sizes with %s", text);
}

inline nautilus_status count_bytes(const char* name, List<Size> shape, int element, long long* bytes) {
  Size total = element;
  int axis = 0;
  for (Size extent : shape) {
    if (extent.value < 0) return fail(NAUTILUS_BAD_SIZE, "axis %d of %s would be %lld", axis, name, extent.value);
    if (extent.lost || extent.value > 1ll << 48) return fail(NAUTILUS_BAD_SIZE, "axis %d of %s would be above 2^48", axis, name);
    total = total * extent, ++axis;
  }
  if (total.lost) return fail(NAUTILUS_BAD_SIZE, "%s would be too large for any memory", name);
  *bytes = total.value;
  return NAUTILUS_OK;
}

// Adds one more part to the end of the workspace. The bytes of a stage that nothing reads may come out negative.
inline nautilus_status reserve(Size bytes, long long* offset, long long* total) {
  const Size end = *total + floordiv(max(bytes, 0) + 255, 256) * 256;
  if (end.lost) return fail(NAUTILUS_BAD_SIZE, "the workspace would be too large for any memory");
  *offset = *total, *total = end.value;
  return NAUTILUS_OK;
}

inline nautilus_status count_blocks(Size blocks, long long limit, long long* count) {
  if (blocks.lost || blocks.value > limit) return fail(NAUTILUS_BAD_SIZE, "these sizes need more than %lld blocks", limit);
  *count = blocks.value;
  return NAUTILUS_OK;
}

struct Array {
  const char* name;
  const void* address;
  long long bytes;
  int alignment;
  bool is_written;
  nautilus_status blame;
};

inline nautilus_status check_arrays(List<Array> arrays) {
  for (const Array& a : arrays) {
    if (a.bytes && !a.address) return fail(a.blame, "%s is null, and must hold %lld bytes", a.name, a.bytes);
    if (a.bytes && uintptr_t(a.address) % a.alignment)
      return fail(a.blame, "%s must be aligned to %d bytes, but it is at %p", a.name, a.alignment, a.address);
  }
  for (const Array& a : arrays)
    for (const Array& b : arrays) {
      if (!a.is_written || &a == &b || !a.bytes || !b.bytes) continue;
      const uintptr_t first = uintptr_t(a.address), second = uintptr_t(b.address);
      if (first < second ? second - first < uintptr_t(a.bytes) : first - second < uintptr_t(b.bytes))
        return fail(NAUTILUS_OVERLAP, "%s is written, and overlaps %s", a.name, b.name);
    }
  return NAUTILUS_OK;
}

// At a thread's first call this also makes the device's context current, which the driver's own functions need.
inline nautilus_status check_device(const void* probe, const char* flag, int shared_bytes) {
  static thread_local int checked = -1;
  int device = 0, most = 0;
  NAUTILUS_TRY(cuda(cudaGetDevice(&device), "cudaGetDevice"));
  if (device == checked) return NAUTILUS_OK;
  cudaFuncAttributes attributes = {};
  NAUTILUS_TRY(cuda(cudaFuncGetAttributes(&attributes, probe), "loading the kernels"));
  if (attributes.maxThreadsPerBlock == 32)
    return fail(NAUTILUS_WRONG_DEVICE, "the kernels need %s, in the build and in GPU %d", flag, device);
  NAUTILUS_TRY(cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "cudaDeviceGetAttribute"));
  if (shared_bytes > most)
    return fail(NAUTILUS_WRONG_DEVICE, "a block needs %d bytes of shared memory, and GPU %d has %d", shared_bytes, device, most);
  checked = device;
  return NAUTILUS_OK;
}

// A kernel that waits for the one before it may start early. One whose blocks wait for each other is cooperative.
enum class Start { plain, early, cooperative };

// A kernel's cluster size is in its binary, so this serves clusters too.
inline nautilus_status launch(const char* name, const void* kernel, long long blocks, int threads, int shared_bytes,
                              Start start, List<const void*> arguments, cudaStream_t stream) {
  if (blocks <= 0) return NAUTILUS_OK;
  if (shared_bytes > 48 << 10)  // what a kernel may have without asking
    NAUTILUS_TRY(cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), name));
  if (start == Start::cooperative) {  // any number of blocks will do, and this card may be smaller than the target
    int device = 0, most = 0;
    NAUTILUS_TRY(cuda(cudaGetDevice(&device), "cudaGetDevice"));
    NAUTILUS_TRY(cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMultiProcessorCount, device), "cudaDeviceGetAttribute"));
    if (blocks > most) blocks = most;
  }
  cudaLaunchAttribute attribute = {};
  if (start == Start::cooperative) attribute.id = cudaLaunchAttributeCooperative, attribute.val.cooperative = 1;
  else attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization, attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(unsigned(blocks)), dim3(threads), size_t(shared_bytes), stream, &attribute, start == Start::plain ? 0u : 1u};
  return cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments.begin())), name);
}
