// Overlapped launches (programmatic dependent launch): sm_90 and later.

// Waits until the kernel before this one has ended, and its writes can be seen. Then lets the next one start, which
// happens once each block has said so or ended: so only the last RESIDENT blocks need to.
// Compilers move loads through `const __restrict__` pointers past any barrier, but never ahead of a branch that might
// skip them. The branch here is never taken, for grids have one dimension.
template <int RESIDENT> __device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  unsigned rows;
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.y;" : "=r"(rows)::"memory");
  if (rows > 1) {
    asm volatile("exit;");
    __builtin_unreachable();
  }
  if (gridDim.x - blockIdx.x <= RESIDENT) asm volatile("griddepcontrol.launch_dependents;");
#endif
}
