// Products of 32 x 32 float16 matrices in shared memory, on mma.m8n8k4, by a block of four warps.
//
// Each of the block's 16 quad pairs computes 8 x 8 of the result. A square has 128 pieces, so every
// thread moves one piece of an operand, and ends with eight neighbouring values of the result.
#pragma once
#include "pieces.cuh"
#include "quad_pairs.cuh"

constexpr int kSide = 32, kSidePieces = kSide / 8, kSquareThreads = kSide * kSidePieces;

// The piece of a square that this thread has.
struct Place {
  int row, piece;

  // For copies from global memory, where neighbouring lanes should read neighbouring pieces.
  static Place in_copy() {
    return {int(threadIdx.x / kSidePieces), int(threadIdx.x % kSidePieces)};
  }

  // A warp has a quarter of a product, so two of its quad pairs share each load of an operand.
  static Place in_product() {
    const int warp = threadIdx.x / kWarp;
    return {warp / 2 * 16 + quad_pair() / 2 * 8 + place_in_pair(), warp % 2 * 2 + quad_pair() % 2};
  }
};

struct Square {
  uint4 pieces[kSide][kSidePieces];

  // Two rows span the banks, and the swizzle keeps every access free of conflicts. Along K, half a
  // warp reads one piece of the rows 0 to 3 and 8 to 11. Across K, it reads two neighbouring pieces
  // of four consecutive rows, which is also what a quarter of a warp stores of a product.
  uint4& operator[](Place at) { return pieces[at.row][at.piece ^ (at.row & 2 | at.row >> 3 & 1)]; }

  // This lane's operands for two instructions, which cover the piece `step` of K. Its quad pair
  // has the piece `own` of the operand's other axis.
  template <Run kRun>
  uint4 operands(int own, int step) {
    if constexpr (kRun == Run::kAlongK) {
      return (*this)[{8 * own + place_in_pair(), step}];
    } else {
      // Rows that are 4 or 16 apart have the same swizzle. Constant offsets to them save registers.
      constexpr int kRow = 2 * kSidePieces;
      const uint4& nearest = (*this)[{step % 2 * 8 + this_lane() % 4, own}];
      const uint2* half = reinterpret_cast<const uint2*>(&nearest) + this_lane() / 16;
      const uint2 first = half[step / 2 * 16 * kRow], second = half[(step / 2 * 16 + 4) * kRow];
      return {first.x, first.y, second.x, second.y};
    }
  }
};

// A sum of products of squares, in float32. The whole block calls each method.
class SquareSums {
 public:
  void add_a_bt(Square& a, Square& b) { add<Run::kAlongK, Run::kAlongK>(a, b); }    // A B'
  void add_a_b(Square& a, Square& b) { add<Run::kAlongK, Run::kAcrossK>(a, b); }    // A B
  void add_at_b(Square& a, Square& b) { add<Run::kAcrossK, Run::kAcrossK>(a, b); }  // A' B

  // Gives the values at `Place::in_product()`. A lane has half of each of two rows, and trades
  // with the lane that has the other halves.
  void read(Eight& values) const {
    const bool has_lower_row = this_lane() & 2;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int i = n / 2 * 4 + n % 2;
      const float upper = sums_.values[i], lower = sums_.values[i + 2];
      const float traded = __shfl_xor_sync(kAllLanes, has_lower_row ? upper : lower, 2);
      values[i] = has_lower_row ? traded : upper;
      values[i + 2] = has_lower_row ? lower : traded;
    }
  }

 private:
  template <Run kA, Run kB>
  void add(Square& a, Square& b) {
    const Place own = Place::in_product();
#pragma unroll
    for (int step = 0; step < kSidePieces; ++step) {
      const uint4 left = a.operands<kA>(own.row / 8, step), right = b.operands<kB>(own.piece, step);
      sums_.add_product<kA, kB>({left.x, left.y}, {right.x, right.y});
      sums_.add_product<kA, kB>({left.z, left.w}, {right.z, right.w});
    }
  }

  QuadPairSums sums_;
};

// Squares side by side, on their way from global to shared memory. Volta has no asynchronous copy,
// so they wait in registers.
template <int SQUARES>
struct FetchedSquares {
  uint4 pieces[SQUARES];

  // `stride` counts pieces. From `rows` on, nothing is read and the rows are zero.
  void fetch(const uint4* corner, int stride, int rows, Place at = Place::in_copy()) {
    const uint4* own = corner + (at.row * stride + at.piece);
#pragma unroll
    for (int i = 0; i < SQUARES; ++i) pieces[i] = at.row < rows ? own[i * kSidePieces] : uint4{};
  }

  void store(Square* squares) const {
#pragma unroll
    for (int i = 0; i < SQUARES; ++i) squares[i][Place::in_copy()] = pieces[i];
  }
};
