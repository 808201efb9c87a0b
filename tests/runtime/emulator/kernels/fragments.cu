// Every form of ldmatrix, on four 8 x 8 matrices; then every form of stmatrix, on what the transposing forms gave.
extern "C" __global__ void __launch_bounds__(32, 1) kernel(const unsigned short* X, unsigned* Registers, unsigned short* Stored) {
  unsigned short *in = (unsigned short*)nau::shared_memory(), *out = in + 256, row[8];
  const int lane = threadIdx.x;
  nau::load_vector<8>(row, X + lane * 8), nau::store_vector<8>(in + lane * 8, row);
  nau::sync();
  unsigned r[14];
  nau::ldmatrix<1, 0>(r, in + lane * 8), nau::ldmatrix<2, 0>(r + 1, in + lane * 8), nau::ldmatrix<4, 0>(r + 3, in + lane * 8);
  nau::ldmatrix<1, 1>(r + 7, in + lane * 8), nau::ldmatrix<2, 1>(r + 8, in + lane * 8), nau::ldmatrix<4, 1>(r + 10, in + lane * 8);
  nau::stmatrix<1>(out + lane * 8, r + 7), nau::stmatrix<2>(out + 64 + lane * 8, r + 8), nau::stmatrix<4>(out + 192 + lane * 8, r + 10);
  nau::sync();
  for (int i = 0; i < 14; ++i) nau::store(Registers + i * 32 + lane, r[i]), nau::store(Stored + i * 32 + lane, nau::load(out + i * 32 + lane));
}
