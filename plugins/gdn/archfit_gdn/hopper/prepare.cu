// The part of prefill that does not depend on the previous chunk: the convolution and the norm of q
// and k, the gates and the triangular solve. A block takes a chunk of one key head with all its
// value heads, which share K K' and Q K'.
#include "bulk_store.cuh"
#include "convolve_keys.cuh"
#include "gates.cuh"
#include "invert.cuh"

struct Shared {
  Tile qk[kKeyPlanes];
  union {
    Inputs inputs;
    Tile below;  // reuses the memory once the convolution is done
  };
  Gates gates[kGroup];
};
static_assert(sizeof(Shared) <= SHARED);

// Stores a warp's 16 tokens of a chunk from a tile to global memory.
struct LineWriter {
  int warp, tokens;

  void store(uint4* chunk, Tile& tile) const {
    constexpr int kLineBytes = sizeof(Tile) / kChunk;
    const int first = 16 * warp;
    store_bulk(chunk + 8 * first, tile.pieces[first], min(tokens - first, 16) * kLineBytes);
  }

  void store(uint4* chunk, Sums& rows, Tile& staging) const {
    await_bulk_stores();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Block block;
      round_to<Value>(block, rows + 2 * j);
      store_block(staging.block(warp, j), block);
    }
    store(chunk, staging);
  }
};

// The block's head of q or of k, numbered across all of qkv.
inline int head_of(int first_plane) { return (first_plane == kQ ? 0 : kKeyHeads) + blockIdx.x; }

inline void convolve(Shared& shared, const KeyConvolution& convolution, int first_plane) {
  const ThreadSlice slice;
  Eight y[kRun];
  convolution.run(y, head_of(first_plane), slice, [&] {
    if (first_plane == kQ) convolution.fetch(head_of(kK), slice);
  });
  normalize(y, first_plane == kQ);
  Tile& tile = shared.qk[first_plane + slice.piece / 8];
#pragma unroll
  for (int i = 0; i < kRun; ++i) tile.pieces[slice.first + i][slice.piece % 8 ^ i] = pack(y[i]);
}

// Computes Q K' or K K', as `left` says.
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

// Computes W of one value head from K K'.
inline void solve(Sums& w, Sums& kk, const Gates& gates, Tile& below) {
  const int warp = threadIdx.x / kWarp;
  gates.apply_decay(w, kk);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Block block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float beta = -gates.betas[16 * warp + row_of(i)];
      const float2 pair = pair_of(w + 2 * j, i);
      block[i] = Float16::pack(beta * pair.x, beta * pair.y);
    }
    store_block(below.block(warp, j), block);
  }
  invert(w, below);
  scale_columns(w, gates.betas);
}

// The grid is (key head, sequence from `first` on, chunk from the last on). That order leaves in L2
// what `scan` reads first. Strides are in values.
extern "C" __global__ void __launch_bounds__(kWarpgroup, 4) prepare(
    uint4* lines, float2* decays, int rows, const uint4* qkv, int qkv_stride,
    const u16* b, int b_stride, const u16* a, int a_stride, uint4* conv_states,
    const float4* taps, const float* a_log, const float* dt_bias,
    const int* offsets, const int* slots, const int* starts, int first) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Sequence sequence(offsets, slots, starts, first + blockIdx.y);
  const int chunk = gridDim.z - 1 - blockIdx.z, first_head = blockIdx.x * kGroup;
  const int row = sequence.row_of(chunk), tokens = sequence.tokens_of(chunk);
  // The shuffle shows the compiler that this is warp-uniform.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  await_previous_kernel();
  admit_next_kernel();
  if (tokens <= 0) return;

  const Prepared prepared = {lines, decays, rows};
  const LineWriter own = {warp, tokens};
  const ConvInputs conv_inputs = {qkv, qkv_stride / 8, conv_states, sequence};
  const KeyConvolution convolution = {shared.inputs, conv_inputs, taps, chunk};
  convolution.fetch(head_of(kQ), ThreadSlice());
  const RawGates raw = {b, a, b_stride, a_stride, a_log, dt_bias};
  for (int i = warp; i < kGroup; i += kWarpgroup / kWarp)
    shared.gates[i].compute(&prepared.decay(first_head + i, row), raw, first_head + i, row, tokens);
#pragma unroll 1
  for (int plane = kQ; plane < kKeyPlanes; plane += 2) {
    convolve(shared, convolution, plane);
    own.store(prepared.key(blockIdx.x, plane, row), shared.qk[plane]);
    own.store(prepared.key(blockIdx.x, plane + 1, row), shared.qk[plane + 1]);
  }
  __syncthreads();  // The bulk stores have also fenced the tiles for wgmma.
  if (chunk == 0) {  // half a warp each takes q and k
    const int head = head_of(threadIdx.x % kWarp < kHeadPieces ? kQ : kK);
    conv_inputs.save(head * kHeadPieces + threadIdx.x % kHeadPieces, warp);
  }

  // The two products run one after the other. With both in registers, an SM would hold one block
  // fewer.
  Sums products, result;
  times_keys(products, shared, kQ);  // After this, the warp's lines of Q are free.
#pragma unroll 1
  for (int i = 0; i < kGroup; ++i) {
    shared.gates[i].apply_decay(result, products);
    own.store(prepared.solved(first_head + i, kP, row), result, shared.qk[kQ]);
  }
  times_keys(products, shared, kK);
#pragma unroll 1
  for (int i = 0; i < kGroup; ++i) {
    if (i) __syncthreads();  // the last head's `below` has been read
    solve(result, products, shared.gates[i], shared.below);
    own.store(prepared.solved(first_head + i, kW, row), result, shared.qk[kQ]);
  }
  await_bulk_stores();
}
