// Loads one box, copies shared memory as it lies to Raw, and stores the box elsewhere.
// Settings: T, COUNT (elements in the box), OFFSET (bytes into shared memory), and the coordinates FROM and TO.
extern "C" __global__ void __launch_bounds__(32, 1)
kernel(const __grid_constant__ nau::TensorMap X, const __grid_constant__ nau::TensorMap Y, T* Raw) {
  nau::Barrier* full = (nau::Barrier*)nau::shared_memory();
  T* box = (T*)(nau::shared_memory() + OFFSET);
  if (threadIdx.x == 0) {
    nau::tma_prefetch(X);
    nau::barrier_init(full, 1);
    nau::fence_async();
    nau::tma_load(box, X, full, FROM);
    nau::barrier_expect(full, COUNT * sizeof(T));
  }
  nau::sync();
  nau::barrier_wait(full, 0);
  for (int i = threadIdx.x; i < COUNT; i += 32) nau::store(Raw + i, nau::load(box + i));
  if (threadIdx.x == 0) {
    nau::tma_store(Y, box, TO);
    nau::tma_commit();
    nau::tma_wait<0>();
  }
}
