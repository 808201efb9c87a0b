// f32 C = A B in 16 x 16 tiles, a thread for each element. Settings: the sizes M, N and K.
extern "C" __global__ void __launch_bounds__(256, 1) kernel(const float* __restrict__ A, const float* __restrict__ B, float* __restrict__ C) {
  float *a = (float*)nau::shared_memory(), *b = a + 256, sum = 0;
  const int y = threadIdx.x / 16, x = threadIdx.x % 16, across = (N + 15) / 16;
  const int i = blockIdx.x / across * 16 + y, j = blockIdx.x % across * 16 + x;
  for (int k = 0; k < K; k += 16) {
    nau::store(a + threadIdx.x, i < M && k + x < K ? nau::load(A + i * K + k + x) : 0.f);
    nau::store(b + threadIdx.x, j < N && k + y < K ? nau::load(B + (k + y) * N + j) : 0.f);
    nau::sync();  // published
#pragma unroll
    for (int n = 0; n < 16; ++n) sum = nau::fma(nau::load(a + y * 16 + n), nau::load(b + n * 16 + x), sum);
    nau::sync();  // consumed
  }
  if (i < M && j < N) nau::store(C + i * N + j, sum);
}
