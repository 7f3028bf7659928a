// A pass: 8, 16 or 32 rows of activations times one tile, on mma.m8n8k4.
//
// Each of that instruction's four quad pairs gets the same 8 rows, and its own 8 columns of the
// tile. A decoded weight serves every block of 8 rows in turn. The inputs are cut into parts, whose
// sums are added in order, so a row's bits depend neither on the pass nor on its place there.
#pragma once
#include "qpn/layout.cuh"
#include "quad_pairs.cuh"

constexpr int kBlockRows = 8;
constexpr int kMaxParts = 10;

// A part is a multiple of this many steps.
constexpr int kPartSteps = 4;

// A kernel with a warp for each part. For an SM to hold two blocks, a thread has 96 registers.
#define PASS_KERNEL(resident) \
  extern "C" __global__ void __launch_bounds__(kMaxParts * kWarp, resident)

// The column of weights that this lane feeds in. Its row in each block is `place_in_pair()`.
inline int own_column() { return 8 * quad_pair() + place_in_pair(); }

// The lane that has that place in that quad pair.
inline int lane_at(int pair, int place) { return 4 * pair + place % 4 + place / 4 * 16; }

// A lane's accumulators, which are not those of the rows or the column that it feeds in.
template <int ROWS>
struct Sums {
  static constexpr int kBlocks = ROWS / kBlockRows;

  QuadPairSums blocks[kBlocks];

  // Calls `visit(row, pair of columns, their sums)` for this lane's sums of the first `rows` rows.
  template <class Visit>
  void for_each_pair(int rows, Visit visit) const {
#pragma unroll
    for (int i = 0; i < ROWS; i += 2) {
      const float* values = blocks[i / 8].values + i % 8;
      const int row = i / 8 * kBlockRows + QuadPairSums::row(i % 8);
      const int column = 8 * quad_pair() + QuadPairSums::column(i % 8);
      if (row < rows) visit(row, column / 2, float2{values[0], values[1]});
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

// Adds a step's products for one block of rows. The quad pairs all need the same activations, so
// each has loaded a quarter, and they exchange them by shuffles. That saves registers for loads.
inline void add_step(QuadPairSums& sums, uint4 quarter, const uint4 (&weights)[kStepOctets]) {
#pragma unroll
  for (int i = 0; i < kStepOctets; ++i) {
    const int holder = lane_at(i, place_in_pair());
    const auto exchange = [=](u32 pair) { return __shfl_sync(kAllLanes, pair, holder); };
    sums.add_product({exchange(quarter.x), exchange(quarter.y)}, {weights[i].x, weights[i].y});
    sums.add_product({exchange(quarter.z), exchange(quarter.w)}, {weights[i].z, weights[i].w});
  }
}

// A lane's operands for one step.
template <int ROWS, class Reader>
struct Step {
  static constexpr int kBlocks = Sums<ROWS>::kBlocks;

  uint4 pieces[kPieces], activations[kBlocks];
  Reader reader;

  void add_to(Sums<ROWS>& sums) const {
    const u32 record = reader.record(own_column());
    uint4 weights[kStepOctets];
#pragma unroll
    for (int i = 0; i < kStepOctets; ++i)
      weights[i] = Decoder::decode(reinterpret_cast<const Octet*>(pieces)[i], record, i);
    if constexpr (Decoder::kScalesSums) {
      add_scaled(sums, weights, Decoder::sum_scale(record));
    } else {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) add_step(sums.blocks[i], activations[i], weights);
    }
  }

  void add_scaled(Sums<ROWS>& sums, const uint4 (&weights)[kStepOctets], float own_scale) const {
    // Accumulators i and i + 2 have the same column, so four scales serve all eight.
    float scales[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int holder = lane_at(quad_pair(), QuadPairSums::column(i / 2 * 4 + i % 2));
      scales[i / 2][i % 2] = __shfl_sync(kAllLanes, own_scale, holder);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      QuadPairSums step;
      add_step(step, activations[block], weights);
      float(&values)[8] = sums.blocks[block].values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fmaf(step.values[i], scales[i / 4][i % 2], values[i]);
    }
  }
};

// The rows of activations that a lane feeds in, one for each block.
template <int ROWS>
struct Rows {
  const uint4* pieces;
  u32 starts[Sums<ROWS>::kBlocks];  // in pieces, which takes half the registers of pointers

  // `index_of` says which row of x is each of the pass's first `count`. Rows do not affect each
  // other, so the rest repeat the last one.
  template <class Index>
  Rows(const u16* x, int steps, int count, Index index_of)
      : pieces(reinterpret_cast<const uint4*>(x)) {
#pragma unroll
    for (int i = 0; i < Sums<ROWS>::kBlocks; ++i) {
      const u32 row = index_of(min(i * kBlockRows + place_in_pair(), count - 1));
      starts[i] = row * steps * kStepOctets + quad_pair();
    }
  }

  // This quad pair's quarter of a step.
  uint4 load(int block, int step) const {
    return __ldg(pieces + (starts[block] + step * kStepOctets));
  }
};

// Computes one of `parts` parts of the product with a tile.
template <class Reader, int ROWS>
inline Sums<ROWS> multiply(
    const Matrix& matrix, i64 tile, const Rows<ROWS>& rows, int part, int parts) {
  // A warp issues a round's loads before it uses any. For 8 rows, those are 2 KiB of codes or more.
  constexpr int kRoundSteps = ROWS == kBlockRows && kPieces == 1 ? 4 : 2;

  const int share = divide_up(divide_up(matrix.steps, kPartSteps), parts) * kPartSteps;
  const int first = part * share, end = min(first + share, matrix.steps);
  const Codes* codes = matrix.codes_of(tile) + first;
  const u8* records = matrix.records_of(tile) + first / matrix.group_steps * kGroupBytes;
  int in_group = first % matrix.group_steps;

  Sums<ROWS> sums;
#pragma unroll 1
  for (int step = first; step < end; step += kRoundSteps, codes += kRoundSteps) {
    Step<ROWS, Reader> round[kRoundSteps];
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i) {
      if (step + i >= end) break;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        round[i].pieces[piece] = load_once(codes[i].pieces[piece] + own_column());
#pragma unroll
      for (int block = 0; block < Sums<ROWS>::kBlocks; ++block)
        round[i].activations[block] = rows.load(block, step + i);
      round[i].reader.fetch(records, own_column());
      if (++in_group == matrix.group_steps) in_group = 0, records += kGroupBytes;
    }
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i)
      if (step + i < end) round[i].add_to(sums);
  }
  return sums;
}

// ---- The parts' sums meet in shared memory, where each warp has room for `rows` rows. ----

extern __shared__ float2 partials[];  // [warps][rows][kPairs]

// Odd rows are swizzled, since neighbouring lanes hold the same columns of neighbouring rows.
inline float2& partial(int warp, int rows, int row, int pair) {
  return partials[(warp * rows + row) * kPairs + (pair ^ row % 2 * 2)];
}

inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

template <int ROWS>
inline void store_partial(const Sums<ROWS>& sums, int warp, int rows) {
  sums.for_each_pair(
      rows, [=](int row, int pair, float2 sum) { partial(warp, rows, row, pair) = sum; });
}

// Adds up a row's pair of sums over `parts` warps, from `first` on.
inline float2 add_up(int first, int parts, int rows, int row, int pair) {
  float2 sum = {};
#pragma unroll 4
  for (int warp = first; warp < first + parts; ++warp) sum = sum + partial(warp, rows, row, pair);
  return sum;
}
