// Named barriers, mbarriers, and the fence of the async proxy.
#include "block.h"

namespace nau::emulator {

// The hardware counts whole warps, so a last, partial warp counts as 32 threads.
static void arrive_by_warp(int id, int threads, bool wait, const char* what, Line line) {
  Team& warp = my_warp();
  int operands[] = {id, threads};
  together(warp, what, line, operands, [&] {
    NamedBarrier& barrier = block->named[id];
    if (barrier.arrived && barrier.expected != threads)
      fault(line, "barrier %d is given %d threads here, and %d by warps that have arrived", id, threads, barrier.expected);
    for (Thread& lane : warp) {
      if (memcmp(lane.offer, operands, sizeof operands)) fault(line, "threads diverge: the lanes of a warp name different barriers");
      barrier.arrivals.add(lane);
    }
    barrier.expected = threads, barrier.arrived += WARP;
    wait ? barrier.waiting.push_back(&warp) : wake(warp);
    if (barrier.arrived < threads) return;
    const Knowledge all = std::make_shared<Clock>(std::move(barrier.arrivals.clock));
    for (Team* waiting : barrier.waiting) {
      for (Thread& lane : *waiting) lane.known = all;
      wake(*waiting);
    }
    barrier = {};
  });
}

void block_barrier(Line line) { arrive_by_warp(0, block->warps.size() * WARP, true, "sync", line); }

void named_barrier(int id, int threads, bool wait, Line line) {
  if (id < 0 || id > 15) fault(line, "there is no barrier %d: they are 0 to 15", id);
  if (threads <= 0 || threads % WARP) fault(line, "a barrier's %d threads are not a whole number of warps", threads);
  arrive_by_warp(id, threads, wait, wait ? "sync_group" : "arrive_group", line);
}

constexpr int MOST = (1 << 20) - 1;  // of an mbarrier's arrivals or bytes

void barrier_init(Barrier* address, int count, Line line) {
  const u32 offset = shared_offset(address, 8, 8, "barrier_init", line);
  if (count < 1 || count > MOST) fault(line, "a barrier cannot count %d arrivals", count);
  block->shadow.write(offset, 8, current->access(Kind::INIT, line), *current);
  address->state = block->barriers.size();
  block->barriers.emplace_back(new MemoryBarrier{offset, cluster.slots++, count, count});
}

MemoryBarrier& barrier_at(Block& host, Barrier* address, Kind use, Line line) {
  const u32 offset = shared_offset(address, 8, 8, "barrier", line);
  const Access* write = host.shadow.visible_write(offset, current->access(use, line), *current);
  const u64 index = ((Barrier*)(host.shared + offset))->state;
  if (!write || write->kind != Kind::INIT || index >= host.barriers.size())
    fault(line, "the barrier at shared byte %u%s is not initialized yet, or was overwritten", offset, of_block(host.index).c_str());
  return *host.barriers[index];
}

void advance(MemoryBarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.count;
  complete_phase(barrier);
}

static void arrive(MemoryBarrier& barrier, int bytes, Line line) {
  if (bytes < 0 || barrier.bytes + bytes > MOST) fault(line, "a barrier cannot expect %lld bytes", barrier.bytes + bytes);
  if (!barrier.pending) fault(line, "the barrier at shared byte %u gets more than its %d arrivals in one phase", barrier.offset, barrier.count);
  barrier.bytes += bytes, --barrier.pending;
  barrier.arrivals.add(*current);
  advance(barrier);
}

void barrier_arrive(Barrier* address, int bytes, Line line) { arrive(barrier_at(*block, address, Kind::BARRIER, line), bytes, line); }

void barrier_arrive_remote(Barrier* address, int rank, Line line) {
  Block& host = visit(rank, current->access(Kind::REMOTE_ARRIVAL, line));
  arrive(barrier_at(host, address, Kind::REMOTE_ARRIVAL, line), 0, line);
}

// A wait passes when the running phase has the other parity. So parity 1 passes at once on a new barrier.
void barrier_wait(Barrier* address, int parity, Line line) {
  MemoryBarrier& barrier = barrier_at(*block, address, Kind::BARRIER, line);
  if (parity != 0 && parity != 1) fault(line, "a parity is 0 or 1, not %d", parity);
  while (int(barrier.phases % 2) == parity) {
    barrier.waiting.push_back(current);
    suspend("barrier_wait", line);
  }
  barrier.phases_seen = barrier.phases;
  barrier.acquired.apply(current->known, [&](Clock& clock) { clock.join(barrier.published); });
}

// The fence covers the thread's own writes, and those of others that a barrier has ordered before it.
void fence_async() {
  for (Time& time : current->own) time.fenced = time.done;
  ++current->own[ACCESSES].done;
  block->fences.apply(current->known, [](Clock& clock) {
    for (Time& time : clock.times) time.fenced = time.done;
  });
}

}  // namespace nau::emulator
