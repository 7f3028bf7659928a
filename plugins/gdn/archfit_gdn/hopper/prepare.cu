// All of prefill that does not wait for the chunk before: the convolution, the q/k norm, the gates
// and the triangular solve. A block takes a chunk of one key head with all its value heads, which
// share K K' and Q K'.
#include "convolve.cuh"
#include "invert.cuh"

struct Gates {
  float log_decays[kChunk];  // G, to the base 2
  float betas[kChunk];
};

struct Shared {
  Tile qk[kHeadPlanes];
  union {
    Inputs inputs;
    Tile below;  // afterwards
  };
  Gates gates[kGroup];
};
static_assert(sizeof(Shared) <= SHARED);

struct Chunk {
  const Prepared& prepared;
  int row, tokens;

  // By one warp, with two tokens to a lane. Those past the end neither decay nor write.
  void find_gates(Gates& gates, const RawGates& raw, int head) const {
    const int lane = threadIdx.x % kWarp;
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i, at = row + min(token, tokens - 1);
      const float step = raw.log_decay(at, head), beta = raw.beta(at, head);
      steps[i] = token < tokens ? step : 0;
      gates.betas[token] = token < tokens ? beta : 0;
    }
    float total = steps[0] + steps[1];
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, total, distance);
      if (lane >= distance) total += earlier;
    }
    const float before = __shfl_up_sync(kAllLanes, total, 1);
    const float sums[] = {(lane ? before : 0) + steps[0], total};
    const float last = __shfl_sync(kAllLanes, tokens % 2 ? sums[0] : sums[1], (tokens - 1) / 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      gates.log_decays[token] = sums[i];
      if (token < tokens)
        prepared.decay(head, row + token) = {two_to(sums[i]), two_to(fminf(last - sums[i], 0))};
    }
  }

  // A warp's 16 rows of W or P. They pass through its lines of `tile`, to leave in whole sectors.
  void store_rows(int head, int plane, Sums& rows, Tile& tile) const {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Block block;
      round_to<Value>(block, rows + 2 * j);
      store_block(tile.block(warp, j), block);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = 16 * warp + 4 * i + lane / 8;
      uint4* line = prepared.line(kKeyHeads + head, plane, row + token);
      if (token < tokens) line[lane % 8] = tile.pieces[token][lane % 8];
    }
  }
};

// The block's heads are q, k and then the values. The result counts through all of qkv.
constexpr int kHeads = 2 + kGroup;
inline int head_of(int nth) {
  return nth < 2 ? nth * kKeyHeads + blockIdx.x : 2 * kKeyHeads + blockIdx.x * kGroup + nth - 2;
}

inline void convolve(Shared& shared, const Chunk& chunk, const Convolution& convolution, int nth) {
  const Share share;
  Eight y[kRun];
  convolution.run(y, head_of(nth), share, [&] {
    if (nth + 1 < kHeads) convolution.fetch(head_of(nth + 1), share);
  });
  const bool is_key = nth < 2;
  if (is_key) normalize(y, nth == 0);

  const int plane = (is_key ? nth * kK : kV) + share.piece / 8;
  const int owner = is_key ? blockIdx.x : head_of(nth) - kKeyHeads;
  uint4* lines = chunk.prepared.line(owner, plane, chunk.row + share.first);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint4 values = pack(y[i]);
    const int place = share.piece % 8 ^ i;
    if (is_key) shared.qk[plane].pieces[share.first + i][place] = values;
    store_if(share.first + i < chunk.tokens, lines + 8 * i + place, values);
  }
}

// left K'
inline void times_keys(Sums& sums, Shared& shared, KeyPlane left) {
  Block a[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    load_matrices(a[i], shared.qk[left + i / 4].block(threadIdx.x / kWarp, i % 4));
  open_wgmmas();
  times_transpose<Value>(sums, a, shared.qk + kK);
  commit_wgmmas();
  await_wgmmas<0>();
  pin(sums);
}

// P and W of one value head. A warp's lines of Q are free by now.
inline void solve(Shared& shared, const Chunk& chunk, int head, Sums& qk, Sums& kk) {
  const Gates& gates = shared.gates[head % kGroup];
  const int warp = threadIdx.x / kWarp;
  Sums rows;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Block below;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 16 * warp + row_of(i), column = 16 * j + column_of(i);
      const float own = gates.log_decays[row], beta = -gates.betas[row];
      const float2 theirs = reinterpret_cast<const float2&>(gates.log_decays[column]);
      const float2 fade = {column <= row ? two_to(fminf(own - theirs.x, 0)) : 0,
                           column < row ? two_to(fminf(own - theirs.y, 0)) : 0};
      const float2 q = pair_of(qk + 2 * j, i), k = pair_of(kk + 2 * j, i);
      pair_of(rows + 2 * j, i) = {q.x * fade.x, q.y * fade.y};
      below[i] = Float16::pack(column < row ? beta * k.x * fade.x : 0,
                               column + 1 < row ? beta * k.y * fade.y : 0);
    }
    store_block(shared.below.block(warp, j), below);
  }
  chunk.store_rows(head, kP, rows, shared.qk[kQ]);

  invert(rows, shared.below);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 betas = reinterpret_cast<const float2&>(gates.betas[column_of(i)]);
    pair_of(rows, i).x *= betas.x, pair_of(rows, i).y *= betas.y;
  }
  chunk.store_rows(head, kW, rows, shared.qk[kQ + 1]);
}

// The grid is (key head, chunk, sequence from `first` on). Strides are in values.
extern "C" __global__ void __launch_bounds__(kTeam, 3) prepare(
    uint4* lines, float2* decays, int rows, const uint4* qkv, int qkv_stride,
    const u16* b, int b_stride, const u16* a, int a_stride, uint4* rings,
    const float4* taps, const float* a_log, const float* dt_bias,
    const int* offsets, const int* slots, const int* starts, int first) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Sequence sequence(offsets, slots, starts, first + blockIdx.z);
  const Prepared prepared = {lines, decays, rows};
  const Chunk chunk = {prepared, sequence.row_of(blockIdx.y), sequence.tokens_of(blockIdx.y)};
  const int first_head = blockIdx.x * kGroup, end_head = first_head + kGroup;
  await_previous_kernel();
  if (chunk.tokens <= 0) return;

  const Convolution convolution = {
      shared.inputs, qkv, qkv_stride / 8, rings, taps, sequence, int(blockIdx.y)};
  convolution.fetch(head_of(0), Share());
  for (int i = threadIdx.x / kWarp; i < kGroup; i += kTeam / kWarp)
    chunk.find_gates(shared.gates[i], {b, a, b_stride, a_stride, a_log, dt_bias}, first_head + i);
#pragma unroll 1
  for (int nth = 0; nth < kHeads; ++nth) convolve(shared, chunk, convolution, nth);
  fence_async_proxy();
  __syncthreads();
  if (blockIdx.y == 0) {
    for (int i = threadIdx.x / kHeadPieces; i < kHeads * kTaps; i += kTeam / kHeadPieces)
      convolution.move_ring(head_of(i / kTaps), threadIdx.x % kHeadPieces, i % kTaps);
  }

  Sums qk, kk;
  times_keys(qk, shared, kQ);
  times_keys(kk, shared, kK);
#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    if (head > first_head) __syncthreads();  // the last head's `below` has been read
    solve(shared, chunk, head, qk, kk);
  }
}
