// The argmax, argmin, sum and count of the first Length elements of each row of 48, on a warp and a half.
extern "C" __global__ void __launch_bounds__(48, 1) kernel(const float* X, const int* Length, long long* Indices, double* Values) {
  nau::Pair<float>* partial = (nau::Pair<float>*)nau::shared_memory();
  const int t = threadIdx.x, row = blockIdx.x;
  const bool kept = t < nau::load(Length + row);
  const float x = kept ? nau::load(X + row * 48 + t) : 0.f;
  const float far = nau::infinity<float>();
  nau::Pair<float> high = nau::pair(kept ? x : -far, kept ? t : -1), low = nau::pair(kept ? x : far, high.index), total = nau::pair(x, kept);
  for (int mask = 1; mask < 16; mask *= 2) {
    high = nau::argmax(high, nau::shuffle_xor(high, mask));
    low = nau::argmin(low, nau::shuffle_xor(low, mask));
    total = nau::tally(total, nau::shuffle_xor(total, mask));
  }
  // All the 16 threads of a part store the same values.
  nau::store(partial + t / 16 * 3, high), nau::store(partial + t / 16 * 3 + 1, low), nau::store(partial + t / 16 * 3 + 2, total);
  if (t >= 32) return nau::arrive_group(1, 64);
  nau::sync_group(1, 64);
  if (t > 0) return;
  for (int part = 3; part < 9; part += 3) {
    high = nau::argmax(nau::load(partial + part), high);
    low = nau::argmin(low, nau::load(partial + part + 1));
    total = nau::tally(total, nau::load(partial + part + 2));
  }
  const long long indices[] = {nau::second(high), nau::second(low), nau::second(total)};
  for (int i = 0; i < 3; ++i) nau::store(Indices + row * 3 + i, indices[i]);
  nau::store(Values + row, nau::cast<double>(nau::first(total)));
}
