// C = A B^T for 64 rows of A a block. The blocks of a cluster share B: each loads 8 of its rows for all, through a ring of 2.
// Settings: SIZE, N = 8 SIZE, and STEPS of 64 terms. The comments name lines for the tests to break.
extern "C" __global__ void __cluster_dims__(SIZE, 1, 1) __launch_bounds__(160, 1)
kernel(const __grid_constant__ nau::TensorMap A, const __grid_constant__ nau::TensorMap B, float* C) {
  constexpr int SLOT = (64 + N) * 128, ALL = (1 << SIZE) - 1;
  char* ring = nau::shared_memory();
  nau::Barrier *full = (nau::Barrier*)(ring + 2 * SLOT), *empty = full + 2;
  const int t = threadIdx.x, rank = blockIdx.x % SIZE, role = nau::warp_uniform(t / 128);
  if (t == 0) {
    for (int s = 0; s < 2; ++s) nau::barrier_init(full + s, 1), nau::barrier_init(empty + s, SIZE);
    nau::fence_async();
  }
  nau::cluster_sync();  // initialized
  if (role == 1) {
    if (t == 128)
      for (int step = 0; step < STEPS; ++step) {
        char* slot = ring + step % 2 * SLOT;
        nau::barrier_wait(empty + step % 2, step / 2 % 2 ^ 1);
        nau::barrier_expect(full + step % 2, SLOT);
        nau::tma_load(slot, A, full + step % 2, 64 * step, 64 * blockIdx.x);
        nau::tma_multicast(slot + (64 + 8 * rank) * 128, B, full + step % 2, ALL, 64 * step, 8 * rank);
      }
  } else {
    float d[N / 2] = {};
    for (int step = 0; step < STEPS; ++step) {
      const char* slot = ring + step % 2 * SLOT;
      nau::barrier_wait(full + step % 2, step / 2 % 2);
      nau::pin(d);
      nau::wgmma_fence();
#pragma unroll
      for (int k = 0; k < 128; k += 32)
        nau::wgmma<N, nau::bf16, 0, 0>(d, nau::descriptor(slot + k, 16, 1024, 128), nau::descriptor(slot + 64 * 128 + k, 16, 1024, 128));
      nau::wgmma_commit(), nau::wgmma_wait<0>();
      nau::pin(d);
      if (t < SIZE) nau::barrier_arrive_remote(empty + step % 2, t);  // release
    }
    const int row = 64 * blockIdx.x + t / 32 * 16 + t % 32 / 4;
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) nau::store_vector<2>(C + (row + i / 2 % 2 * 8) * N + i / 4 * 8 + t % 4 * 2, d + i);
  }
  nau::cluster_sync();  // all done
}
