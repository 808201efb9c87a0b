// C[n] = A B^T six ways: each operand K-major or MN-major, and A from registers. K is 64.
// Settings: T, SWIZZLE, N, and the first row of A and of B that the product uses: SHIFT (K-major only) and FIRST.
constexpr int WIDTH = SWIZZLE ? SWIZZLE : 16, CHUNK = WIDTH / 2;

// Tiles are chunks of columns, each WIDTH bytes wide.
__device__ void fetch(T* tile, const nau::TensorMap& map, nau::Barrier* bar, int rows, int columns) {
  for (int c = 0; c < columns; c += CHUNK) nau::tma_load(tile + c * rows, map, bar, c, 0);
}
__device__ unsigned long long k_major(const T* tile, int rows, int row, int k) {
  return nau::descriptor(tile + k / CHUNK * CHUNK * rows + row * CHUNK + k % CHUNK, SWIZZLE ? 16 : rows * 16, 8 * WIDTH, SWIZZLE);
}
__device__ unsigned long long mn_major(const T* tile, int column, int k) {
  return nau::descriptor(tile + k * CHUNK + column, SWIZZLE ? 64 * WIDTH : 128, SWIZZLE ? 8 * WIDTH : 64 * 16, SWIZZLE);
}

extern "C" __global__ void __launch_bounds__(128, 1)
kernel(const __grid_constant__ nau::TensorMap A, const __grid_constant__ nau::TensorMap At, const __grid_constant__ nau::TensorMap B,
       const __grid_constant__ nau::TensorMap Bt, const T* __restrict__ Rows, float* __restrict__ C) {
  T *a = (T*)nau::shared_memory(), *at = a + 72 * 64, *b = at + 64 * 64, *bt = b + 256 * 64;
  nau::Barrier* full = (nau::Barrier*)(bt + 256 * 64);
  const int t = threadIdx.x, row = t / 32 * 16 + t % 32 / 4;
  if (t == 0) {
    nau::barrier_init(full, 1);
    nau::fence_async();
    nau::barrier_expect(full, (72 + 64 + 512) * 128);
    fetch(a, A, full, 72, 64), fetch(at, At, full, 64, 64), fetch(b, B, full, 256, 64), fetch(bt, Bt, full, 64, 256);
  }
  unsigned p[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float two[2];
    nau::load_vector<2>(two, Rows + (row + i % 2 * 8) * 64 + i / 2 * 8 + t % 4 * 2);
    p[i] = nau::pack<T>(two[0], two[1]);
  }
  nau::sync();
  nau::barrier_wait(full, 0);
#pragma unroll 1  // or ptxas clears all six accumulators at the start, and spills them
  for (int way = 0; way < 6; ++way) {
    float d[N / 2] = {};
    nau::pin(d), nau::pin(p);
    nau::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
      const unsigned long long left = way / 2 ? mn_major(at, 0, k) : k_major(a, 72, SHIFT, k);
      const unsigned long long right = way % 2 ? mn_major(bt, FIRST, k) : k_major(b, 256, FIRST, k);
      if (way == 0) nau::wgmma<N, T, 0, 0>(d, left, right);
      if (way == 1) nau::wgmma<N, T, 0, 1>(d, left, right);
      if (way == 2) nau::wgmma<N, T, 1, 0>(d, left, right);
      if (way == 3) nau::wgmma<N, T, 1, 1>(d, left, right);
      if (way == 4) nau::wgmma_registers<N, T, 0>(d, p + k / 4, right);
      if (way == 5) nau::wgmma_registers<N, T, 1>(d, p + k / 4, right);
    }
    nau::wgmma_commit();
    nau::wgmma_wait<0>();
    nau::pin(d);
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) nau::store_vector<2>(C + (way * 64 + row + i / 2 % 2 * 8) * N + i / 4 * 8 + t % 4 * 2, d + i);
  }
}
