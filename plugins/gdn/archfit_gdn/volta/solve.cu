// W and P of every chunk at once. Grid: (chunk, key head, sequence from `first` on).
//
// The block multiplies Q K' and K K' for all value heads of its key head. Then each warp takes a
// value head, with one column of W and of P in each lane.
#include "layer.cuh"

// A product in float32. The padding spreads the rows over the banks.
struct alignas(16) Products {
  float rows[kChunk][kChunk + 4];

  void store(const SquareSums& sums) {
    const Place own = Place::in_product();
    Eight values;
    sums.read(values);
    store_eight(reinterpret_cast<float4*>(&rows[own.row][8 * own.piece]), values);
  }
};

// This lane's column of W as it would be without any decay, by forward substitution in float32.
// The decays only scale the system's rows and inversely its columns, so W is this times E. No entry
// exceeds 1.
inline void substitute(float (&column)[kChunk], const Products& kk, const Steps& steps) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float rest = i == this_lane();
#pragma unroll
    for (int j = 0; j < i; ++j) rest -= kk.rows[i][j] * column[j];
    column[i] = steps.strength_of(i) * rest;
  }
}

extern "C" __global__ void __launch_bounds__(kSquareThreads, 3)
solve(u16* matrices, const uint4* convolved, const float2* all_steps, int rows, const int* offsets,
      int first) {
  __shared__ Square q[kKeySquares], k[kKeySquares];
  __shared__ Products qk, kk;

  const int key_head = blockIdx.y;
  const Tokens chunk = Tokens::of_sequence(offsets, first + blockIdx.z).chunk(blockIdx.x);
  if (chunk.count <= 0) return;

  QueriesAndKeys fetched;
  fetched.fetch(convolved, chunk, key_head);
  fetched.q.store(q);
  fetched.k.store(k);
  __syncthreads();

  SquareSums qk_sums, kk_sums;
#pragma unroll
  for (int i = 0; i < kKeySquares; ++i) {
    qk_sums.add_a_bt(q[i], k[i]);
    kk_sums.add_a_bt(k[i], k[i]);
  }
  qk.store(qk_sums);
  kk.store(kk_sums);
  __syncthreads();

  const int lane = this_lane();
#pragma unroll 1
  for (int member = this_warp(); member < kGroup; member += kSquareThreads / kWarp) {
    const i64 head = key_head * kGroup + member;
    Steps steps;
    steps.fetch(all_steps + head * rows, chunk);
    float column[kChunk];
    substitute(column, kk, steps);

    u16* out = matrices + (head * rows + chunk.row) * 2 * kChunk + lane;
#pragma unroll
    for (int i = 0; i < kChunk; ++i, out += 2 * kChunk) {
      const float decay = steps.decay_between(lane, i);
      const u32 w_and_p = Float16::pack(decay * column[i], decay * qk.rows[i][lane]);
      if (i < chunk.count) out[0] = w_and_p, out[kChunk] = w_and_p >> 16;
    }
  }
}
