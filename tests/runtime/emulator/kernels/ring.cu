// C[32, 8] = A[32, K] B[K, 8] by mma.sync, behind a ring of 2 that cp.async fills. Settings: T, and K, a multiple of 8.
extern "C" __global__ void __launch_bounds__(64, 1) kernel(const T* __restrict__ A, const T* __restrict__ B, float* __restrict__ C) {
  T* ring = (T*)nau::shared_memory();
  const int t = threadIdx.x, lane = t % 32;
  float d[4] = {};
  for (int k = 0; k < K + 16; k += 16) {
    if (k < K) {
      T* slot = ring + k / 16 % 2 * 640;
      nau::copy_async<16>(slot + t * 8, A + t / 2 * K + k + t % 2 * 8, k + t % 2 * 8 < K);
      if (t < 16) nau::copy_async<8>(slot + 512 + t * 4, B + k * 8 + t * 4, k + t / 2 < K);
      if (t >= 32) nau::copy_async<4>(slot + 512 + t * 2, B + k * 8 + t * 2, k + t / 4 < K);
    }
    nau::copy_commit();
    if (k == 0) continue;
    nau::copy_wait<1>();  // landed
    nau::sync();  // published
    const T* slot = ring + (k / 16 - 1) % 2 * 640;
    unsigned a[4], b[2];
    nau::ldmatrix<4, 0>(a, slot + (t / 32 * 16 + lane % 16) * 16 + lane / 16 * 8);
    nau::ldmatrix<2, 1>(b, slot + 512 + lane % 16 * 8);
    nau::mma<T>(d, a, b);
    nau::sync();  // consumed
  }
  nau::store_vector<2>(C + t / 32 * 128 + lane * 2, d);
  nau::store_vector<2>(C + t / 32 * 128 + 64 + lane * 2, d + 2);
}
