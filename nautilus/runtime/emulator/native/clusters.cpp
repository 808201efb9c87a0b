// What the blocks of a cluster share: a barrier, and each other's shared memory.
#include "block.h"

namespace nau::emulator {

static void count_arrival() {
  ClusterBarrier& barrier = cluster.barrier;
  if (--barrier.pending || !barrier.alive) return;
  barrier.pending = barrier.alive;
  complete_phase(barrier);
}

void cluster_arrive(bool release, Line line) {
  if (current->arrivals > current->waits) fault(line, "the thread arrives at the cluster's barrier twice; a cluster_wait is missing");
  ++current->arrivals;
  if (release) cluster.barrier.arrivals.add(*current);
  count_arrival();
}

void cluster_wait(const char* what, Line line) {
  ClusterBarrier& barrier = cluster.barrier;
  if (current->arrivals == current->waits) fault(line, "deadlock: the thread waits for itself; a cluster_arrive is missing");
  if (barrier.phases < ++current->waits) barrier.waiting.push_back(current), suspend(what, line);
  barrier.acquired.apply(current->known, [&](Clock& clock) { clock.join(barrier.published); });
}

// Ending counts as an arrival, but orders no memory.
void leave_cluster() {
  --cluster.barrier.alive;
  if (current->arrivals == cluster.barrier.phases) count_arrival();
}

// The block that an access goes to. Any completed phase of the barrier shows that all the blocks have started.
Block& reach(int rank, Kind kind, Line line) {
  const u64 size = cluster.launch->cluster;
  if (rank < 0 || u64(rank) >= size) fault(line, "this %s names rank %d, and the cluster has ranks 0 to %llu", name_of(kind), rank, size - 1);
  Block& host = cluster.blocks[rank];
  if (&host != block && !current->at(cluster.barrier.slot).done)
    fault(line, "this %s goes to block %u, which may not have started; a cluster barrier before it is missing", name_of(kind), host.index);
  return host;
}

Block& visit(int rank, const Access& access) {
  Block& host = reach(rank, access.kind, access.line);
  if (&host == block) return host;
  host.visits.resize(cluster.launch->cluster * cluster.launch->threads);
  host.visits[current->id] = access;
  return host;
}

void read_remote(void* value, const void* address, int rank, int bytes, Line line) {
  const Access access = current->access(Kind::REMOTE_LOAD, line);
  const u32 offset = shared_offset(address, bytes, bytes, name_of(access.kind), line);
  Block& host = visit(rank, access);
  host.shadow.read(offset, bytes, access, *current);
  memcpy(value, host.shared + offset, bytes);
}

void write_remote(void* address, int rank, const void* value, int bytes, Line line) {
  const Access access = current->access(Kind::REMOTE_STORE, line);
  const u32 offset = shared_offset(address, bytes, bytes, name_of(access.kind), line);
  Block& host = visit(rank, access);
  host.shadow.write(offset, bytes, access, *current, !memcmp(host.shared + offset, value, bytes));
  memcpy(host.shared + offset, value, bytes);
}

// A block's memory lasts until its last thread ends. So one of its threads must know that each visit is over.
// Nothing promises that a multicast outlives its sender, so the same goes for those.
void check_visits() {
  const Block& host = *block;
  if (host.visits.empty() && host.sent.empty()) return;
  Arrivals ends;
  for (Thread& thread : block->threads) ends.add(thread);
  for (const Access& access : host.visits)
    if (ends.clock.at(access.slot).done < access.time) {
      current = &cluster.thread(access.thread), enter(*current->home);
      fault(access.line, "this %s goes to block %u, which may have exited; a cluster_sync after it is missing", name_of(access.kind),
            host.index);
    }
  for (const Access& access : host.sent)
    if (ends.clock.at(access.slot).done < access.time)
      fault(access.line, "the block may exit before this multicast has reached the others; a cluster_sync after their waits is missing");
}

}  // namespace nau::emulator
