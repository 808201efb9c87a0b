// TMA: boxes of a tensor, copied to and from shared memory.
#include "block.h"

namespace nau::emulator {

static u32 box_bytes(const TensorMap& map) {
  u32 bytes = map.strides[0];
  for (int axis = 0; axis < map.rank; ++axis) bytes *= map.box[axis];
  return bytes;
}

// Calls visit(shared offset, global address, bytes inside the tensor) for each 16 bytes of the box.
template <class Visit> static void each_piece(const TensorMap& map, const void* shared, const Corner& corner, const char* what, Visit visit) {
  const Line line = Line(corner.at[0].line);
  const long long size = map.strides[0], first = corner.at[0].value * size, row_bytes = map.box[0] * size;
  int rank = 0;
  while (rank < 5 && corner.at[rank].line) ++rank;
  if (!map.rank) fault(line, "this %s uses the map of an empty tensor", what);
  if (rank != map.rank) fault(line, "this %s has %d coordinates, and its map has %d axes", what, rank, map.rank);
  if (first % 16) fault(line, "misaligned: this %s starts at byte %lld of a row, and needs a multiple of 16", what, first);
  const u32 total = box_bytes(map), start = shared_offset(shared, total, 128, what, line);
  for (u32 row = 0; row < total / row_bytes; ++row) {
    char* global = map.base;
    bool inside = true;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const u64 index = (long long)corner.at[axis].value + rest % map.box[axis] * map.steps[axis];
      inside = inside && index < map.shape[axis];
      global += index * map.strides[axis];
    }
    for (long long at = first; at < first + row_bytes; at += 16) {
      const u32 offset = swizzled(SHARED_START + start + row * row_bytes + (at - first), map.swizzle) - SHARED_START;
      shared_offset(block->shared + offset, 16, 16, what, line);
      visit(offset, global + at, inside && at >= 0 ? std::clamp<long long>(map.shape[0] * size - at, 0, 16) : 0);
    }
  }
}

// A load counts its whole box, even where that is outside the tensor.
struct Delivery : Completion {
  MemoryBarrier& barrier;
  u32 phase, bytes;
  Line line;

  Delivery(MemoryBarrier& barrier, u32 bytes, Line line) : barrier(barrier), phase(barrier.phases), bytes(bytes), line(line) {}
  void finish() override {
    if (barrier.phases != phase)
      fault(line, "the barrier at shared byte %u ended its phase with this TMA load in flight: it expects too few bytes", barrier.offset);
    barrier.bytes -= bytes;
    advance(barrier);
  }
};

// Rounds the four floats of a piece, with ties to even.
static void round_to_tf32(void* piece) {
  u32 words[4];
  memcpy(words, piece, 16);
  for (u32& word : words) word = ((word & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : word + 0xfff + (word >> 13 & 1)) & 0xffffe000;
  memcpy(piece, words, 16);
}

static Access load_into(Block& host, Kind kind, void* shared, const TensorMap& map, Barrier* address, const Corner& corner) {
  const Line line = Line(corner.at[0].line);
  MemoryBarrier& barrier = barrier_at(host, address, kind, line);
  barrier.loads.last = barrier.phases + 1, barrier.loads.line = line;
  const Access access = {kind, current->id, line, barrier.slot, barrier.loads.last};
  each_piece(map, shared, corner, name_of(kind), [&](u32 offset, const char* global, int bytes) {
    host.shadow.write(offset, 16, access, *current);
    memset(host.shared + offset, 0, 16);
    if (bytes) check_global(global, bytes, 16, false, name_of(kind), line), memcpy(host.shared + offset, global, bytes);
    if (map.rounds) round_to_tf32(host.shared + offset);
  });
  if (&host != block && current->at(barrier.slot).done < barrier.phases)
    fault(line, "this multicast may be counted in an earlier phase of the barrier at shared byte %u of block %u", barrier.offset, host.index);
  complete_sometime(std::make_unique<Delivery>(barrier, box_bytes(map), line));
  return access;
}

void tma_load(void* shared, const TensorMap& map, Barrier* address, const Corner& corner) {
  load_into(*block, Kind::TMA_LOAD, shared, map, address, corner);
}

// Each block gets its copy at a time of its own, which may be before it expects the bytes.
void tma_multicast(void* shared, const TensorMap& map, Barrier* address, unsigned mask, const Corner& corner) {
  const Line line = Line(corner.at[0].line);
  if (!mask) fault(line, "this multicast's mask names no block");
  for (int rank = 0; mask >> rank; ++rank) {
    if (!(mask >> rank & 1)) continue;
    Block& host = reach(rank, Kind::MULTICAST, line);
    const Access access = load_into(host, Kind::MULTICAST, shared, map, address, corner);
    if (&host == block) continue;
    std::vector<Access>& sent = block->sent;
    const auto earlier = std::find_if(sent.begin(), sent.end(), [&](const Access& other) { return other.slot == access.slot; });
    (earlier == sent.end() ? sent.emplace_back() : *earlier) = access;
  }
}

// tma_wait does not wait for the writes, so they may come at any time before the block ends.
struct GlobalWrites : Completion {
  struct Piece { char* to; char data[16]; };
  std::vector<Piece> pieces;

  void finish() override {
    for (const Piece& piece : pieces) memcpy(piece.to, piece.data, 16);
  }
};

// Unlike a load, a store is clipped only to whole pieces: it writes on past a row's end, to the next multiple of 16 bytes.
void tma_store(const TensorMap& map, const void* shared, const Corner& corner) {
  const Line line = Line(corner.at[0].line);
  for (const Coordinate& coordinate : corner.at)
    if (coordinate.value < 0) fault(line, "a TMA store cannot start at the negative coordinate %d", coordinate.value);
  Groups& stores = current->stores;
  stores.last = stores.committed + 1, stores.line = line;
  const Access access = {Kind::TMA_STORE, current->id, line, current->first_slot + STORES, stores.last};
  auto writes = std::make_unique<GlobalWrites>();
  each_piece(map, shared, corner, "TMA store", [&](u32 offset, char* global, int bytes) {
    block->shadow.read(offset, 16, access, *current);
    if (!bytes) return;
    check_global(global, 16, 16, true, bytes < 16 ? "TMA store's last, unclipped piece" : "TMA store", line);
    writes->pieces.push_back({global});
    memcpy(writes->pieces.back().data, block->shared + offset, 16);
  });
  complete_sometime(std::move(writes));
}

void tma_commit() { ++current->stores.committed; }

void tma_wait(int pending) {
  u32& done = current->own[STORES].done;
  done = std::max<int>(done, current->stores.committed - pending);
}

}  // namespace nau::emulator
