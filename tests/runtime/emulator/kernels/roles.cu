// bf16 C = A B^T in 128 x 64 tiles: a loader and two workers around a ring of 2, persistent, with a staged store.
// Settings: the sizes M, N and K. The comments name lines for the tests to break.
extern "C" __global__ void __launch_bounds__(384, 1)
kernel(const __grid_constant__ nau::TensorMap A, const __grid_constant__ nau::TensorMap B, const __grid_constant__ nau::TensorMap C) {
  nau::bf16 *ring = (nau::bf16*)nau::shared_memory(), *staging = ring + 2 * 192 * 64;
  nau::Barrier *full = (nau::Barrier*)(staging + 128 * 64), *empty = full + 2;
  const int role = nau::warp_uniform(threadIdx.x / 128), t = threadIdx.x % 128, across = (N + 63) / 64, tiles = (M + 127) / 128 * across;
  if (threadIdx.x == 0) {
    for (int s = 0; s < 2; ++s) nau::barrier_init(full + s, 1), nau::barrier_init(empty + s, 2);
    nau::fence_async();
  }
  nau::sync();  // initialized
  int step = 0;
  if (role == 0) {
    nau::release_registers<40>();
    if (t == 0)
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
        for (int k = 0; k < K; k += 64, ++step) {
          nau::barrier_wait(empty + step % 2, step / 2 % 2 ^ 1);  // slot free
          nau::barrier_expect(full + step % 2, 192 * 128);
          nau::tma_load(ring + step % 2 * 192 * 64, A, full + step % 2, k, tile / across * 128);
          nau::tma_load(ring + step % 2 * 192 * 64 + 128 * 64, B, full + step % 2, k, tile % across * 64);
        }
  } else {
    nau::claim_registers<232>();
    nau::bf16* mine = staging + (role - 1) * 64 * 64;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      float acc[32] = {};
      for (int k = 0; k < K; k += 64, ++step) {
        const nau::bf16 *a = ring + step % 2 * 192 * 64 + (role - 1) * 64 * 64, *b = ring + step % 2 * 192 * 64 + 128 * 64;
        nau::barrier_wait(full + step % 2, step / 2 % 2);  // slot full
        nau::pin(acc);
        nau::wgmma_fence();  // registers ready
#pragma unroll
        for (int i = 0; i < 64; i += 16)
          nau::wgmma<64, nau::bf16, 0, 0>(acc, nau::descriptor(a + i, 16, 1024, 128), nau::descriptor(b + i, 16, 1024, 128));
        nau::wgmma_commit();
        nau::wgmma_wait<1>();  // previous product
        if (k > 0 && t == 0) nau::barrier_arrive(empty + (step - 1) % 2);  // release
      }
      nau::wgmma_wait<0>();  // last product
      nau::pin(acc);
      if (t == 0) nau::barrier_arrive(empty + (step - 1) % 2);
      if (t == 0) nau::tma_wait<0>();  // previous store
      nau::sync_group(role, 128);  // staging free
#pragma unroll
      for (int i = 0; i < 32; i += 8) {
        unsigned packed[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) packed[j] = nau::pack<nau::bf16>(acc[i + 2 * j], acc[i + 2 * j + 1]);
        const int row = t / 32 * 16 + t % 16;
        nau::stmatrix<4>(mine + row * 64 + ((i / 4 + t % 32 / 16) ^ row % 8) * 8, packed);
      }
      nau::fence_async();  // staging visible
      nau::sync_group(role, 128);  // staging full
      if (t == 0) nau::tma_store(C, mine, tile % across * 64, tile / across * 128 + (role - 1) * 64), nau::tma_commit();
    }
    if (t == 0) nau::tma_wait<0>();  // last store
  }
}
