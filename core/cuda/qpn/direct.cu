// The two stages of a mixture of experts, for so few routes that they seldom share an expert. A
// route is one of a token's `top_k` choices, and has the index token * top_k + rank.
//
// A pass serves one route, with a warp for each part. The grid's first axis is the tile of outputs.
#include "qpn/activations.cuh"
#include "qpn/product.cuh"

inline bool is_in_bank(int id, int experts) { return id >= 0 && id < experts; }

// This block's tile of an expert.
inline i64 tile_of(int id) { return i64(id) * gridDim.x + blockIdx.x; }

// Leaves this warp's part of the product of an expert and a row of x in shared memory.
template <class Reader>
inline void multiply_row(const Matrix& bank, int id, const u16* x, int row, int warp, int parts) {
  const Rows<kBlockRows> own(x, bank.steps, 1, [=](int) { return row; });
  store_partial(multiply<Reader>(bank, tile_of(id), own, warp % parts, parts), warp, 1);
}

// This lane's pair of outputs, from the parts of the warps from `first` on. An id outside the bank
// gives zeros.
inline u32 outputs_of(const Matrix& bank, int id, int experts, int first, int parts) {
  if (!is_in_bank(id, experts)) return 0;
  return bank.outputs(tile_of(id), this_lane(), add_up(first, parts, 1, 0, this_lane()));
}

// intermediate [routes, tiles * 16] from x [tokens, steps * 32], with a block for each route.
PASS_KERNEL(2) w13(
    Activated* intermediate, const u16* x, const int* ids, int top_k, int experts,
    MATRIX_PARAMETERS) {
  const Matrix bank = MATRIX;
  const int route = blockIdx.y, id = ids[route], parts = blockDim.x / kWarp, pair = threadIdx.x;
  if (is_in_bank(id, experts))
    multiply_row<W13_READER>(bank, id, x, route / top_k, this_warp(), parts);
  __syncthreads();
  if (pair >= kPairs) return;
  const u32 both = outputs_of(bank, id, experts, 0, parts);
  intermediate[(i64(route) * tiles + blockIdx.x) * kPairs + pair] = ACTIVATION(both);
}

// A pair of one route's outputs, and that route's weight.
struct Finished {
  u32 both;
  float share;
};

// out [tokens, tiles * 32], with a block for each token and `parts` warps for each of its routes.
// If there are more routes than that leaves room for, they run in several rounds.
PASS_KERNEL(2) w2_and_sum(
    u32* out, const u16* intermediate, const int* ids, const float* shares, int top_k, int parts,
    int experts, MATRIX_PARAMETERS) {
  __shared__ Finished finished[kMaxParts][kPairs];
  const Matrix bank = MATRIX;
  const int slots = blockDim.x / kWarp / parts, end = (blockIdx.y + 1) * top_k;
  const int warp = this_warp(), slot = warp / parts, pair = this_lane();
  float2 total = {};
  for (int first = end - top_k; first < end; first += slots) {
    const int route = first + slot, id = route < end ? ids[route] : -1;
    const bool exists = is_in_bank(id, experts);
    // The share of an id outside the bank may be NaN.
    const float share = exists ? shares[route] : 0;
    if (exists) multiply_row<Decoder::Reader>(bank, id, intermediate, route, warp, parts);
    __syncthreads();
    if (warp % parts == 0 && pair < kPairs) {
      finished[slot][pair] = {outputs_of(bank, id, experts, warp, parts), share};
    }
    __syncthreads();
    for (int i = 0; warp == 0 && i < min(slots, end - first); ++i) {
      const auto [both, weight] = finished[i][pair % kPairs];
      const float2 wide = Float16::unpack(both);
      total = {fmaf(weight, wide.x, total.x), fmaf(weight, wide.y, total.y)};
    }
  }
  const i64 tile = i64(blockIdx.y) * tiles + blockIdx.x;
  if (threadIdx.x < kPairs) out[tile * kPairs + pair] = Float16::pack(total.x, total.y);
}
