// Stands in for the calls of CUDA that a launcher and the example make, through the linker's --wrap.
// Memory is the host's. Launches and tensor maps go to Python, which runs them in the emulator: see machines.py.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstring>
#include <map>

extern "C" {

struct Card {
  cudaError_t (*launch)(const char* name, unsigned blocks, unsigned threads, void** arguments, size_t shared, void* stream, int is_early);
  void* encode;
  void* (*allocate)(size_t bytes);
  int probe_threads, shared_limit;
} card;

struct Kernel { const char* name; size_t shared = 48 << 10; };
static Kernel& kernel(const void* function) { static std::map<const void*, Kernel> all; return all[function]; }

void __wrap___cudaRegisterFunction(void**, const char* function, char*, const char* name) { kernel(function).name = name; }

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* at, const void* function, void** arguments) {
  if (at->dynamicSmemBytes > kernel(function).shared || !at->gridDim.x) return cudaErrorInvalidValue;
  const bool is_early = at->numAttrs == 1 && at->attrs->id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                        at->attrs->val.programmaticStreamSerializationAllowed;
  return card.launch(kernel(function).name, at->gridDim.x, at->blockDim.x, arguments, at->dynamicSmemBytes, at->stream, is_early);
}

cudaError_t __wrap_cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) kernel(function).shared = value;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* found) {
  *function = card.encode;
  *found = strcmp(name, "cuTensorMapEncodeTiled") ? cudaDriverEntryPointSymbolNotFound : cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) { return found->maxThreadsPerBlock = card.probe_threads, cudaSuccess; }
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = card.shared_limit, cudaSuccess; }
cudaError_t __wrap_cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t __wrap_cudaMalloc(void** address, size_t bytes) { return *address = card.allocate(bytes), cudaSuccess; }
cudaError_t __wrap_cudaFree(void*) { return cudaSuccess; }
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) { return memcpy(to, from, bytes), cudaSuccess; }
cudaError_t __wrap_cudaStreamCreate(cudaStream_t* stream) { return *stream = cudaStreamPerThread, cudaSuccess; }
cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t __wrap_cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

}
