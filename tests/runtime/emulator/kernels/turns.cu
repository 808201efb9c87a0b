// Two warpgroups take turns to append to a log in shared memory. Barrier 1 + g opens the turn of warpgroup g.
extern "C" __global__ void __launch_bounds__(256, 1) kernel(int* Log) {
  int* log = (int*)nau::shared_memory();
  const int group = threadIdx.x / 128, t = threadIdx.x % 128;
  if (group == 1) nau::store(log + t, t), nau::arrive_group(1, 256);
  for (int turn = 0; turn < 4; ++turn) {
    nau::sync_group(1 + group, 256);  // my turn
    const int mine = group ? 127 - t : t;
    nau::store(log + mine, nau::load(log + mine) * 3 + 1 + group);
    if (group == 0 || turn < 3) nau::arrive_group(2 - group, 256);  // your turn
  }
  nau::sync();
  if (group == 0) nau::store(Log + t, nau::load(log + t));
}
