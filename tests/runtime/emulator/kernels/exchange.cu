// Each block pushes its values to the next block of its cluster, and pulls those of the one after that.
// Settings: T, SIZE (of the cluster), THREADS.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(SIZE, 1, 1) kernel(const T* X, T* Pushed, T* Pulled) {
  nau::cluster_arrive();  // started
  T *inbox = (T*)nau::shared_memory(), *outbox = inbox + THREADS;
  const int t = threadIdx.x, rank = blockIdx.x % SIZE, at = blockIdx.x * THREADS + t;
  const T x = nau::load(X + at);
  nau::store(outbox + t, x);
  nau::cluster_wait();  // all started
  nau::store_remote(inbox + THREADS - 1 - t, (rank + 1) % SIZE, x);
  nau::cluster_sync();  // delivered
  nau::store(Pushed + at, nau::load(inbox + t));
  nau::store(Pulled + at, nau::load_remote(outbox + t, (rank + 2) % SIZE));
  nau::cluster_sync();  // all done
}
