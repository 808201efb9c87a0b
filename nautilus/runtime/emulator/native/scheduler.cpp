// Runs the blocks of a launch, each thread as a fiber, in an order that the seed decides. Faults end here.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <time.h>

#include <cstdarg>
#include <cstdio>

#include "block.h"

namespace nau::emulator {

Index thread_index, block_index, grid_size;

static Stacks stacks;
static Context scheduler;
static sigjmp_buf escape;
static char report[4096];
static size_t report_size;
static u64 random_state;

static u32 random_below(u32 bound) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * bound >> 32;
}

template <class T> static T take_any(std::vector<T>& items) {
  std::swap(items[random_below(items.size())], items.back());
  T item = std::move(items.back());
  return items.pop_back(), std::move(item);
}

static void say_list(const char* format, va_list values) {
  report_size += vsnprintf(report + report_size, sizeof report - report_size, format, values);
  report_size = std::min(report_size, sizeof report - 1);
}

__attribute__((format(printf, 1, 2))) static void say(const char* format, ...) {
  va_list values;
  va_start(values, format), say_list(format, values), va_end(values);
}

static void say_where(Line line) {
  say("block %u", block_index.x);
  if (current) say(", thread %d", current->index);
  if (int(line)) say(", line %d", int(line));
  say(": ");
}

void fault(Line line, const char* format, ...) {
  say_where(line);
  va_list values;
  va_start(values, format), say_list(format, values), va_end(values);
  siglongjmp(escape, 1);
}

void refuse(const char* what, Line line) { fault(line, "%s", what); }

void fail_assertion(const char* message) { fault(Line(), "assertion failed: %s", message); }

void suspend(const char* in, Line line) {
  current->waiting_in = in, current->line = line;
  current->context.switch_to(scheduler);
}

void complete_sometime(std::unique_ptr<Completion> completion) {
  completion->home = block;
  if (random_below(2)) completion->finish();
  else cluster.in_flight.push_back(std::move(completion));
}

static void thread_body() {
  cluster.launch->enter(cluster.launch->arguments);
  if (current->copies.last > current->own[COPIES].done)
    fault(current->copies.line, "the thread ends with this cp.async in flight; a copy_commit or a copy_wait is missing");
  if (current->stores.last > current->own[STORES].done)
    fault(current->stores.line, "the thread ends with this TMA store in flight; a tma_commit or a tma_wait is missing");
  current->finished = true;
  leave_cluster();
  stacks.give(current->stack);
  suspend("", Line());
}

static void say_who_waits(const Block& stuck) {
  const std::vector<Thread>& threads = stuck.threads;
  const auto start_line = [&] { cluster.launch->cluster > 1 ? say("\n  block %u, ", stuck.index) : say("\n  "); };
  for (size_t first = 0, next; first < threads.size(); first = next) {
    const Thread& thread = threads[first];
    for (next = first + 1; next < threads.size(); ++next)
      if (threads[next].line != thread.line || strcmp(threads[next].waiting_in, thread.waiting_in)) break;
    start_line();
    next == first + 1 ? say("thread %zu: ", first) : say("threads %zu to %zu: ", first, next - 1);
    thread.finished ? say("ended") : say("in %s at line %d", thread.waiting_in, int(thread.line));
  }
  for (auto& barrier : stuck.barriers)
    if (!barrier->waiting.empty()) {
      start_line();
      say("the barrier at shared byte %u has completed %u phases, and lacks %d arrivals and %lld bytes", barrier->offset,
          barrier->phases, barrier->pending, barrier->bytes);
    }
}

[[noreturn]] static void deadlock() {
  say_where(Line());
  say("deadlock");
  for (const Block& stuck : cluster) say_who_waits(stuck);
  siglongjmp(escape, 1);
}

static void start_block(int rank, const Knowledge& nothing) {
  const Launch& launch = *cluster.launch;
  const int count = launch.threads;
  block->shared = shared_memory_of(rank);
  memset(block->shared, 0xff, launch.shared_bytes);  // NaN in every float type
  block->shadow.reset(launch.shared_bytes, block->index);
  block->threads.clear(), block->warps.clear(), block->warpgroups.clear(), block->barriers.clear();
  block->visits.clear(), block->sent.clear(), block->fences.clear();
  for (NamedBarrier& barrier : block->named) barrier = {};
  block->threads.resize(count);
  block->spare_registers = 0;
  for (int i = 0; i < count; ++i) {
    Thread& thread = block->threads[i];
    thread.home = block, thread.index = i, thread.id = rank * count + i;
    thread.first_slot = OWN_SLOTS * thread.id, thread.known = nothing;
    cluster.ready.push_back(&thread);
    if (i % WARP == 0) block->warps.push_back({&thread, std::min(WARP, count - i)});
    if (i % WARPGROUP == 0) {
      block->warpgroups.push_back({{&thread, std::min(WARPGROUP, count - i)}, cluster.slots++});
      block->warpgroups.back().registers = launch.registers;
    }
  }
}

static void start_cluster(const Launch& launch, u32 first_block) {
  const u32 threads = launch.cluster * launch.threads;
  const Knowledge nothing = std::make_shared<Clock>();
  cluster.launch = &launch, cluster.slots = OWN_SLOTS * threads;
  cluster.barrier = {cluster.slots++, threads, threads};
  cluster.in_flight.clear(), cluster.ready.clear();
  for (u32 rank = 0; rank < launch.cluster; ++rank) {
    cluster.blocks[rank].index = first_block + rank;
    enter(cluster.blocks[rank]), start_block(rank, nothing);
  }
}

static void end_block() {
  for (const Warpgroup& group : block->warpgroups)
    if (group.products.last > group.waited)
      fault(group.products.line, "the block ends with this wgmma in flight; a wgmma_commit or a wgmma_wait is missing");
  for (auto& barrier : block->barriers)
    if (barrier->loads.last > barrier->phases_seen)
      fault(barrier->loads.line, "the block ends with this TMA load in flight; a barrier_wait is missing");
}

static void run_cluster(const Launch& launch, u32 first_block) {
  start_cluster(launch, first_block);
  while (!cluster.ready.empty() || !cluster.in_flight.empty()) {
    if (!cluster.in_flight.empty() && (cluster.ready.empty() || random_below(256) == 0)) {
      const auto completion = take_any(cluster.in_flight);
      enter(*completion->home), completion->finish();
      continue;
    }
    current = take_any(cluster.ready);
    enter(*current->home), thread_index.x = current->index;
    if (!current->stack) {
      if (!(current->stack = stacks.take())) fault(Line(), "there is no memory for the thread's stack");
      current->context.start(current->stack, stacks.bytes(), thread_body);
    }
    scheduler.switch_to(current->context);
    current = nullptr;
  }
  if (cluster.barrier.alive) enter(*cluster.begin()), deadlock();
  for (Block& ended : cluster) enter(ended), end_block();
  for (Block& ended : cluster) enter(ended), check_visits();
}

// While it lives, a crash of the kernel's own code is a fault like any other.
class CrashHandler {
 public:
  CrashHandler() {
    static char stack[1 << 17];  // the fiber's may be what overflowed
    const stack_t mine = {stack, 0, sizeof stack};
    struct sigaction action = {};
    action.sa_handler = handle, action.sa_flags = SA_ONSTACK;
    owner = pthread_self();
    sigaltstack(&mine, &previous_stack);
    for (int i = 0; i < COUNT; ++i) sigaction(SIGNALS[i], &action, &previous[i]);
  }
  ~CrashHandler() { restore(), sigaltstack(&previous_stack, nullptr); }

 private:
  static constexpr int COUNT = 4, SIGNALS[COUNT] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  static inline struct sigaction previous[COUNT];
  static inline pthread_t owner;
  stack_t previous_stack;

  static void restore() {
    for (int i = 0; i < COUNT; ++i) sigaction(SIGNALS[i], &previous[i], nullptr);
  }
  static void handle(int signal) {
    if (!pthread_equal(owner, pthread_self())) return restore();  // not ours: it recurs, under the usual handler
    fault(Line(), "%s", signal == SIGFPE ? "an integer division overflows" : "the kernel crashed: a wild address, or too much local memory");
  }
};

static double seconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// Runs blocks for a moment and advances `done`, so that Python can answer Ctrl-C. Returns the fault's text, or null.
extern "C" __attribute__((visibility("default"))) const char* nau_run_blocks(const Launch* launch, u64* done) {
  CrashHandler handler;
  stacks.reclaim(launch->cluster * launch->threads);
  current = nullptr, report_size = 0, grid_size.x = launch->blocks;
  if (sigsetjmp(escape, 1)) return report;
  constexpr u64 PRIME = 2654435761;  // above any grid's size, so its multiples visit every cluster once
  const u64 clusters = launch->blocks / launch->cluster;
  for (const double end = seconds() + 0.1; *done < launch->blocks && seconds() < end; *done += launch->cluster) {
    const u32 first_block = (*done / launch->cluster * PRIME + launch->seed % PRIME) % clusters * launch->cluster;
    random_state = (launch->seed + 1) * 0x9e3779b97f4a7c15 ^ first_block * 0xbf58476d1ce4e5b9;
    run_cluster(*launch, first_block);
  }
  return nullptr;
}

}  // namespace nau::emulator
