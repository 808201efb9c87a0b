// C = Start + A B^T by ldmatrix and mma, for 16 rows, 8 columns and 128 bytes of K. Settings: T, and the accumulator's type D.
extern "C" __global__ void __launch_bounds__(32, 1) kernel(const T* A, const T* B, const D* Start, D* C) {
  constexpr int PIECE = 16 / sizeof(T), ROW = 8 * PIECE;
  T *a = (T*)nau::shared_memory(), *b = a + 16 * ROW;
  const int lane = threadIdx.x;
  for (int i = lane; i < 16 * ROW; i += 32) nau::store(a + i, nau::load(A + i));
  for (int i = lane; i < 8 * ROW; i += 32) nau::store(b + i, nau::load(B + i));
  nau::sync();
  D d[4];
  nau::load_vector<2>(d, Start + 2 * lane), nau::load_vector<2>(d + 2, Start + 64 + 2 * lane);
  for (int k = 0; k < ROW; k += 2 * PIECE) {
    unsigned left[4], right[2];
    nau::ldmatrix<4, false>(left, a + lane % 16 * ROW + k + lane / 16 * PIECE);
    nau::ldmatrix<2, false>(right, b + lane % 8 * ROW + k + lane / 8 % 2 * PIECE);
    nau::mma<T>(d, left, right);
  }
  nau::store_vector<2>(C + 2 * lane, d), nau::store_vector<2>(C + 64 + 2 * lane, d + 2);
}
