// The state of the running blocks. Clusters run one at a time, and a launch without them has clusters of one block.
#pragma once
#include <cstring>
#include <string>

#include "fiber.h"
#include "shadow.h"

namespace nau::emulator {

constexpr int WARP = 32, WARPGROUP = 128, LARGEST_CLUSTER = 8;
constexpr u32 SHARED_START = 1024;  // the address of dynamic shared memory: the system keeps the first kilobyte

// An array in global memory. Python fills this in, and Launch: see arguments.py.
struct Region {
  const char* name;
  char* start;
  u64 bytes;
  u64 run;          // bytes in each stretch without gaps
  const u64* axes;  // the stride and the extent of each axis that repeats the stretch, largest stride first
  u64 rank, writable;
};

struct Launch {
  void (*enter)(void**);
  void** arguments;
  const Region* regions;
  u64 region_count, blocks, cluster, threads, shared_bytes, registers, seed;
};

// One thread's copies or stores. Group n is the one that the n-th commit closes.
struct Groups {
  u32 committed = 0;
  u32 last = 0;  // the group of the latest operation
  Line line{};
};

// A register of an accumulator whose product is in flight. The register itself holds a marked NaN meanwhile.
struct Held {
  void* address;
  u32 bits, group;
};

struct Block;

struct Thread : Observer {
  Block* home;
  int index;
  uint16_t id;  // in the cluster
  Context context;
  char* stack = nullptr;
  bool finished = false;
  const char* waiting_in = nullptr;
  Line line{};
  void* offer = nullptr;  // its operands in a collective instruction
  Groups copies, stores;
  std::vector<Held> held;
  u32 arrivals = 0, waits = 0;  // at the cluster's barrier

  Access access(Kind kind, Line at) const { return {kind, id, at, first_slot, own[ACCESSES].done}; }
};

// Threads that execute an instruction together: a warp or a warpgroup.
struct Team {
  Thread* first;
  int size, arrived = 0;
  const Thread* leader = nullptr;  // the first to arrive

  Thread* begin() const { return first; }
  Thread* end() const { return first + size; }
};

struct Warpgroup : Team {
  u32 slot = 0, waited = 0;
  Groups products;
  bool fenced = false;
  int registers = 0, wanted = 0;
};

struct NamedBarrier {
  int expected = 0, arrived = 0;
  Arrivals arrivals;
  std::vector<Team*> waiting;
};

// An mbarrier.
struct MemoryBarrier {
  u32 offset, slot;
  int count, pending;
  long long bytes = 0;  // expected and not yet delivered
  u32 phases = 0;       // completed
  u32 phases_seen = 0;  // by some thread's wait
  Groups loads;         // a group is a phase
  Arrivals arrivals;
  Clock published;
  Memo acquired;
  std::vector<Thread*> waiting;
};

// The barrier of a whole cluster. It counts threads, not warps, and stops counting those that have ended.
struct ClusterBarrier {
  u32 slot, alive, pending;
  u32 phases = 0;  // completed
  Arrivals arrivals;
  Clock published;
  Memo acquired;
  std::vector<Thread*> waiting;
};

// The end of a TMA operation, which the scheduler may put off.
struct Completion {
  Block* home;
  virtual void finish() = 0;
  virtual ~Completion() = default;
};

struct Block {
  u32 index;
  char* shared;
  Shadow shadow;
  std::vector<Thread> threads;
  std::vector<Team> warps;
  std::vector<Warpgroup> warpgroups;
  NamedBarrier named[16];
  std::vector<std::unique_ptr<MemoryBarrier>> barriers;
  std::vector<Access> visits;  // the latest access to this block by each thread of the others; empty if there was none
  std::vector<Access> sent;    // its latest multicast to each barrier of the others
  Memo fences;
  int spare_registers;  // for each thread of a warpgroup
};

struct Cluster {
  const Launch* launch;
  Block blocks[LARGEST_CLUSTER];
  ClusterBarrier barrier;
  std::vector<std::unique_ptr<Completion>> in_flight;
  std::vector<Thread*> ready;
  u32 slots;

  Block* begin() { return blocks; }
  Block* end() { return blocks + launch->cluster; }
  Thread& thread(uint16_t id) { return blocks[id / launch->threads].threads[id % launch->threads]; }
};

inline Cluster cluster;
inline Block* block;     // the one that is running
inline Thread* current;  // null in the scheduler

// scheduler.cpp
[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(Line, const char* format, ...);
void suspend(const char* in, Line);
void complete_sometime(std::unique_ptr<Completion>);

// memory.cpp
char* shared_memory_of(int rank);
u32 shared_offset(const void* address, u64 bytes, u32 alignment, const char* what, Line);
void check_global(const void* address, u64 bytes, u32 alignment, bool writes, const char* what, Line);

// barriers.cpp
MemoryBarrier& barrier_at(Block& host, Barrier*, Kind use, Line);
void advance(MemoryBarrier&);  // to the next phase, if this one has all its arrivals and bytes

// clusters.cpp
Block& reach(int rank, Kind, Line);
Block& visit(int rank, const Access&);  // and note that the block must outlive the access
void leave_cluster();                   // as a thread ends
void check_visits();                    // once the running block and its cluster have ended

inline void enter(Block& next) { block = &next, block_index.x = next.index; }

// Reports name a block only if it is not the running one.
inline std::string of_block(u32 index) { return index == block->index ? "" : " of block " + std::to_string(index); }

inline void wake(const Team& team) {
  for (Thread& thread : team) cluster.ready.push_back(&thread);
}

// Ends a phase of an mbarrier or of the cluster's barrier: publishes what the arrivals knew, and wakes those who wait.
template <class PhasedBarrier> void complete_phase(PhasedBarrier& barrier) {
  barrier.arrivals.clock.raise(barrier.slot, {++barrier.phases, 0});
  barrier.published = barrier.arrivals.clock;
  barrier.acquired.clear();
  cluster.ready.insert(cluster.ready.end(), barrier.waiting.begin(), barrier.waiting.end());
  barrier.waiting.clear();
}

// Every thread of the team must reach the same instruction. The last to come runs `act`, which wakes the team when it may go on.
template <class Act> void together(Team& team, const char* what, Line line, void* offer, Act act) {
  current->offer = offer;
  if (team.arrived++ == 0) team.leader = current;
  else if (team.leader->line != line || strcmp(team.leader->waiting_in, what))
    fault(line, "threads diverge: this one is in %s, while thread %d is in %s at line %d", what, team.leader->index,
          team.leader->waiting_in, int(team.leader->line));
  if (team.arrived == team.size) team.arrived = 0, act();
  suspend(what, line);
}

inline Team& my_warp() { return block->warps[current->index / WARP]; }

// Bits 7 and up of a shared address choose which 16-byte piece of its row it names. So the pattern depends on nothing else.
inline u32 swizzled(u32 address, u32 width) { return width ? address ^ (address >> 3 & (width - 16)) : address; }

}  // namespace nau::emulator
