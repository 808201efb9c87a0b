// The instructions of a whole warp: shuffles, ldmatrix, stmatrix and mma.sync. None of them orders memory.
#include "block.h"
#include "terms.h"

namespace nau::emulator {

static Team& full_warp(const char* what, Line line) {
  if (my_warp().size < WARP) fault(line, "%s needs 32 lanes, and this warp has %d", what, my_warp().size);
  return my_warp();
}

// A lane that does not exist gives an undefined value: here, poison.
void shuffle(void* value, int bytes, int mask, bool from_first, Line line) {
  if (mask < 0 || mask >= WARP) fault(line, "a shuffle's mask of %d leaves the warp", mask);
  struct Offer { void* value; int source; } mine = {value, from_first ? 0 : current->index % WARP ^ mask};
  Team& warp = my_warp();
  together(warp, from_first ? "warp_uniform" : "shuffle_xor", line, &mine, [&] {
    char values[WARP][16];
    memset(values, 0xff, sizeof values);
    for (int lane = 0; lane < warp.size; ++lane) memcpy(values[lane], ((Offer*)warp.first[lane].offer)->value, bytes);
    for (Thread& lane : warp) memcpy(((Offer*)lane.offer)->value, values[((Offer*)lane.offer)->source], bytes);
    wake(warp);
  });
}

// Lane 8m + r gives the address of row r of matrix m. Lane l's register m holds row l / 4, columns 2 (l % 4) and the next.
void ldmatrix(unsigned* registers, const void* row, int count, bool transpose, Line line) {
  Team& warp = full_warp("ldmatrix", line);
  struct Offer { unsigned* registers; unsigned short row[8]; } mine = {registers};
  if (current->index % WARP < 8 * count) {
    shared_offset(row, 16, 16, "ldmatrix", line);
    read(mine.row, row, 16, line);
  }
  together(warp, "ldmatrix", line, &mine, [&] {
    const auto offer = [&](int lane) { return (Offer*)warp.first[lane].offer; };
    for (int lane = 0; lane < WARP; ++lane)
      for (int m = 0; m < count; ++m) {
        const auto at = [&](int r, int c) -> unsigned { return transpose ? offer(8 * m + c)->row[r] : offer(8 * m + r)->row[c]; };
        offer(lane)->registers[m] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    wake(warp);
  });
}

void stmatrix(void* row, const unsigned* registers, int count, bool transpose, Line line) {
  Team& warp = full_warp("stmatrix", line);
  struct Offer { const unsigned* registers; unsigned short row[8]; } mine = {registers};
  together(warp, "stmatrix", line, &mine, [&] {
    const auto offer = [&](int lane) { return (Offer*)warp.first[lane].offer; };
    for (int lane = 0; lane < WARP; ++lane)
      for (int m = 0; m < count; ++m)
        for (int e = 0; e < 2; ++e) {
          const int r = lane / 4, c = lane % 4 * 2 + e;
          (transpose ? offer(8 * m + c)->row[r] : offer(8 * m + r)->row[c]) = offer(lane)->registers[m] >> 16 * e;
        }
    wake(warp);
  });
  if (current->index % WARP < 8 * count) {
    shared_offset(row, 16, 16, "stmatrix", line);
    write(row, mine.row, 16, line);
  }
}

// 16 rows by 8 columns. The fragments are 8 rows of 16 bytes, as ldmatrix gives them: A's go down and then across, and B's are N by K.
void mma(void* d, const unsigned* a, const unsigned* b, Term term, Line line) {
  Team& warp = full_warp("mma", line);
  struct Offer { unsigned* d; const unsigned *a, *b; } mine = {(unsigned*)d, a, b};
  together(warp, "mma", line, &mine, [&] {
    const int per_word = terms_per_word(term), half = 4 * per_word;
    float left[16][MOST_TERMS], right[MOST_TERMS][8], sum[16][8] = {};
    for (int lane = 0; lane < WARP; ++lane) {
      const Offer& offer = *(Offer*)warp.first[lane].offer;
      for (int e = 0; e < per_word; ++e) {
        const int row = lane / 4, k = lane % 4 * per_word + e;
        for (int r = 0; r < 4; ++r) left[row + r % 2 * 8][k + r / 2 * half] = element(offer.a[r], e, term);
        for (int r = 0; r < 2; ++r) right[k + r * half][row] = element(offer.b[r], e, term);
      }
    }
    for (int i = 0; i < 16; ++i)
      for (int k = 0; k < 2 * half; ++k)
        for (int j = 0; j < 8; ++j) sum[i][j] += left[i][k] * right[k][j];
    for (int lane = 0; lane < WARP; ++lane)
      for (int r = 0; r < 4; ++r) {
        unsigned* at = ((Offer*)warp.first[lane].offer)->d + r;
        set_word(at, accumulated(word_at(at), sum[lane / 4 + r / 2 * 8][lane % 4 * 2 + r % 2], term));
      }
    wake(warp);
  });
}

// A lane has terms lane % 4 and lane % 4 + 4 of rows lane / 4 and lane / 4 + 8, and of column lane / 4.
void mma(double* d, const double* a, const double* b, Line line) {
  Team& warp = full_warp("mma", line);
  struct Offer { double* d; const double *a, *b; } mine = {d, a, b};
  together(warp, "mma", line, &mine, [&] {
    const auto of = [&](int lane) { return (Offer*)warp.first[lane].offer; };
    for (int lane = 0; lane < WARP; ++lane)
      for (int r = 0; r < 4; ++r)
        for (int k = 0; k < 8; ++k) {
          const double left = of(lane / 4 * 4 + k % 4)->a[r / 2 + k / 4 * 2];
          const double right = of((lane % 4 * 2 + r % 2) * 4 + k % 4)->b[k / 4];
          of(lane)->d[r] = nau::fma(left, right, of(lane)->d[r]);
        }
    wake(warp);
  });
}

}  // namespace nau::emulator
