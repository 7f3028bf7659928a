// A pass: up to 8 rows of activations times one tile, on mma.m8n8k4.
//
// That instruction is four 8 x 8 x 4 products, one for each quad pair: lanes 4p to 4p + 3 and the
// four lanes 16 above them. All four get the same rows, and each its own 8 columns of the tile.
// The warps of a block take a part of the inputs each, and their sums are added in that order.
#pragma once
#include "readers.cuh"

constexpr int kPassRows = 8, kPairs = kTile / 2;
constexpr int kMaxWarps = 10;

// A warp issues the loads of this many steps, 2 KiB of codes, before it uses any of them.
constexpr int kRoundSteps = 4;

// That takes 96 registers a thread, so an SM holds 20 warps and has up to 40 KiB in flight.
#define PASS_KERNEL extern "C" __global__ void __launch_bounds__(kMaxWarps * kWarp, 2)

// The shuffle shows the assembler that the result is warp-uniform.
inline int this_warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }
inline int this_lane() { return threadIdx.x % kWarp; }
inline int quad_pair() { return this_lane() / 4 % 4; }

// The row of activations and the column of weights that this lane feeds in.
inline int own_row() { return this_lane() % 4 + this_lane() / 16 * 4; }
inline int own_column() { return 8 * quad_pair() + own_row(); }

// The first of the four lanes that feed a row in.
inline int feeder_of(int row) { return row % 4 + row / 4 * 16; }

// One warp's sums, by row and pair of columns.
struct Partial {
  float2 pairs[kPassRows][kPairs];
};

extern __shared__ Partial partials[];  // one for each warp

inline float2 add_up(const Partial* first, int parts, int row, int pair) {
  float2 sum = first->pairs[row][pair];
#pragma unroll 4
  for (int part = 1; part < parts; ++part) {
    const float2 next = first[part].pairs[row][pair];
    sum = {sum.x + next.x, sum.y + next.y};
  }
  return sum;
}

// A lane's accumulators: two rows by two pairs of columns, and not the row or column that it feeds.
struct Sums {
  float values[8] = {};

  // Accumulates four inputs of this lane's row and of its column.
  void add_product(u32 x01, u32 x23, u32 w01, u32 w23) {
    float(&d)[8] = values;
    asm volatile(
        "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7},"
        "  {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]),
          "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "r"(x01), "r"(x23), "r"(w01), "r"(w23));
  }

  // Stores the sums, but only of the rows that `lanes` fed in.
  void store(Partial& to, u32 lanes = kAllLanes) const {
    const int lane = this_lane();
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int row = lane / 16 * 4 + (i & 2) + (lane & 1);
      const int column = 8 * quad_pair() + (i & 4) + (lane & 2);
      if (lanes >> feeder_of(row) & 1) to.pairs[row][column / 2] = {values[i], values[i + 1]};
    }
  }
};

// Bypasses the L1 cache, which is left to activations and records.
inline uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

// A lane's operands for one step. The quad pairs all need the same activations, so each loads a
// quarter and they exchange them by shuffles. That leaves registers for a whole round.
template <class Reader>
struct Step {
  uint4 codes, activations;
  Reader reader;

  void add_to(Sums& sums) const {
    const u32 record = reader.record(own_column());
    const u32 words[kStepWords] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < kStepWords; ++i) {
      const int holder = (this_lane() & 0b10011) + 4 * i;  // this row's lane in quad pair i
      const auto exchange = [=](u32 pair) { return __shfl_sync(kAllLanes, pair, holder); };
      const uint4 weights = decode(words[i], record);
      sums.add_product(exchange(activations.x), exchange(activations.y), weights.x, weights.y);
      sums.add_product(exchange(activations.z), exchange(activations.w), weights.z, weights.w);
    }
  }
};

// Computes one of `parts` parts of K of the product with the matrix's first tile. `row` is what
// this lane feeds in. Rows do not affect each other, so a lane that has none may repeat another's.
template <class Reader>
inline Sums multiply(const Matrix& tile, const u16* row, int part, int parts) {
  const int share = divide_up(divide_up(tile.steps, kRoundSteps), parts) * kRoundSteps;
  const int first = part * share, group_steps = tile.group_steps();
  const Codes* codes = tile.codes + first;
  const uint4* activations = reinterpret_cast<const uint4*>(row + first * kStep) + quad_pair();
  int group = first / group_steps, in_group = first % group_steps;

  Sums sums;
#pragma unroll 1
  for (int left = min(share, tile.steps - first); left > 0; left -= kRoundSteps) {
    Step<Reader> round[kRoundSteps];
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i) {
      if (i >= left) break;
      round[i].codes = load_once(codes[i].columns + own_column());
      round[i].activations = __ldg(activations + i * kStepWords);
      round[i].reader.fetch(tile.records + group, own_column());
      if (++in_group == group_steps) in_group = 0, ++group;
    }
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i)
      if (i < left) round[i].add_to(sums);
    codes += kRoundSteps;
    activations += kRoundSteps * kStepWords;
  }
  return sums;
}
