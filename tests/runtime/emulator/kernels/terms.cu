// C[way] = Start + A B^T by wgmma, with A in shared memory and in registers, and then A B^T alone. K is 128 bytes.
// Settings: T, the accumulator's type D, SWIZZLE and N.
constexpr int WIDTH = SWIZZLE ? SWIZZLE : 16;

__device__ unsigned long long operand(const char* tile, int rows, int byte) {
  return nau::descriptor(tile + byte / WIDTH * WIDTH * rows + byte % WIDTH, SWIZZLE ? 16 : rows * 16, 8 * WIDTH, SWIZZLE);
}

extern "C" __global__ void __launch_bounds__(128, 1)
kernel(const __grid_constant__ nau::TensorMap A, const __grid_constant__ nau::TensorMap B, const unsigned* Words, const D* Start, D* C) {
  char *a = nau::shared_memory(), *b = a + 64 * 128;
  nau::Barrier* full = (nau::Barrier*)(b + N * 128);
  const int t = threadIdx.x, row = t / 32 * 16 + t % 32 / 4;
  if (t == 0) {
    nau::barrier_init(full, 1);
    nau::fence_async();
    nau::barrier_expect(full, (64 + N) * 128);
    for (int c = 0; c < 128; c += WIDTH) nau::tma_load(a + c * 64, A, full, c / sizeof(T), 0), nau::tma_load(b + c * N, B, full, c / sizeof(T), 0);
  }
  unsigned p[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) p[i] = nau::load(Words + (row + i % 2 * 8) * 32 + i / 2 * 4 + t % 4);
  nau::sync();
  nau::barrier_wait(full, 0);
#pragma unroll 1
  for (int way = 0; way < 3; ++way) {
    D d[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) nau::load_vector<2>(d + i, Start + (row + i / 2 % 2 * 8) * N + i / 4 * 8 + t % 4 * 2);
    nau::pin(d), nau::pin(p);
    if (way == 1) {
      nau::wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) nau::wgmma_registers<N, T, 0>(d, p + 4 * k, operand(b, N, 32 * k));
      nau::wgmma_commit(), nau::wgmma_wait<0>();
    } else {
      nau::wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) nau::wgmma<N, T, 0, 0>(d, operand(a, 64, 32 * k), operand(b, N, 32 * k), k > 0 || way == 0);
      nau::wgmma_commit(), nau::wgmma_wait<0>();
    }
    nau::pin(d);
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) nau::store_vector<2>(C + (way * 64 + row + i / 2 % 2 * 8) * N + i / 4 * 8 + t % 4 * 2, d + i);
  }
}
