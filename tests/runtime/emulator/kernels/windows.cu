// One tile of 128 rows, each as wide as the swizzle. C[first] multiplies a window of it by another: groups of 8 rows, PITCH
// rows apart, that start at row `first` on the left and at 8 - first on the right. Settings: SWIZZLE and PITCH.
extern "C" __global__ void __launch_bounds__(128, 1) kernel(const __grid_constant__ nau::TensorMap X, float* C) {
  char* tile = nau::shared_memory();
  nau::Barrier* full = (nau::Barrier*)(tile + 128 * SWIZZLE);
  const int t = threadIdx.x, row = t / 32 * 16 + t % 32 / 4;
  if (t == 0) nau::barrier_init(full, 1), nau::fence_async(), nau::barrier_expect(full, 128 * SWIZZLE), nau::tma_load(tile, X, full, 0, 0);
  nau::sync();
  nau::barrier_wait(full, 0);
#pragma unroll 1
  for (int first = 0; first < 9; ++first) {
    float d[12] = {};
    nau::pin(d);
    nau::wgmma_fence();
#pragma unroll
    for (int k = 0; k < SWIZZLE; k += 32)
      nau::wgmma<24, nau::bf16, 0, 0>(d, nau::descriptor(tile + first * SWIZZLE + k, 16, PITCH * SWIZZLE, SWIZZLE),
                                      nau::descriptor(tile + (8 - first) * SWIZZLE + k, 16, PITCH * SWIZZLE, SWIZZLE));
    nau::wgmma_commit(), nau::wgmma_wait<0>();
    nau::pin(d);
#pragma unroll
    for (int i = 0; i < 12; i += 2) nau::store_vector<2>(C + (first * 64 + row + i / 2 % 2 * 8) * 24 + i / 4 * 8 + t % 4 * 2, d + i);
  }
}
