// The queries in `out` attend to the cache, and are replaced with their results. If the contexts
// are split, each split stores a partial output and its log-sum-exp (LSE) instead.
//
// Prompts, decodes and drafts all take this kernel. A warp that has no rows only helps to fetch.
#include "online_softmax.cuh"

// Which token of the batch and which query head a row is.
struct Query {
  i64 token;
  int head;

  Query(int first_token, int kv_head, u32 row)
      : token(first_token + row / kGroup), head(kv_head * kGroup + row % kGroup) {}

  i64 index() const { return token * kHeads + head; }
};

inline void load_query(Band& band, const u16* head, bool exists) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int piece = 4 * step + quad_pair();
    band.query[step] =
        exists && piece < kPieces ? reinterpret_cast<const uint4*>(head)[piece] : uint4{};
  }
}

// Calls `store(column, pair)` with this lane's sums of one row, multiplied by `factor`.
template <class Store>
inline void for_each_pair(const Band& band, int side, float factor, Store store) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int i = 2 * side; i < 8; i += 4) {
      const float* pair = band.sums[step].values + i;
      const int column = Band::column(step, i);
      if (column < kWidth) store(column, float2{pair[0] * factor, pair[1] * factor});
    }
  }
}

// The gate's heads may begin anywhere, so its values are loaded one by one.
inline float2 gated(float2 y, const u16* gate) {
  const float2 logits = Float16::unpack(gate[0] | u32(gate[1]) << 16);
  return {y.x * sigmoid(logits.x), y.y * sigmoid(logits.y)};
}

// The grid is (block of rows x split, KV head, sequence from `first_sequence` on). The last rows go
// first, because they have the most keys to attend to. `partials` and `lses` begin with the first
// token of `first_sequence`. `scale` includes log2(e).
extern "C" __global__ void __launch_bounds__(kWarps * kWarp, RESIDENT_BLOCKS) attend(
    u16* out, float2* partials, float* lses, int splits,
    const u16* __restrict__ gate, int gate_row, int gate_head,
    const CachedPiece* keys, const CachedPiece* values, float k_scale, float v_scale,
    const int* block_tables, int table_stride, const int* offsets, const int* positions,
    int first_sequence, float scale, const float* sinks) {
  __shared__ Tile key_tile, value_tile;
  const int sequence = first_sequence + blockIdx.z, kv_head = blockIdx.y;
  const int split = blockIdx.x % splits, first_token = offsets[sequence];
  const int first_row = (gridDim.x - 1 - blockIdx.x) / splits * kBlockRows;
  const int end_row = min(first_row + kBlockRows, (offsets[sequence + 1] - first_token) * kGroup);
  if (first_row >= end_row) return;
  const Rows block = {positions[first_token], first_row, end_row};
  const Rows rows = block.of_warp(this_warp());
  const Span span = Span::split(block, split, splits);
  const int* block_table = block_tables + i64(sequence) * table_stride;
#if KV_FP8
  scale *= kE4m3Unit * k_scale, v_scale *= kE4m3Unit;
#else
  v_scale = 1;
#endif

  Fetch fetch;
  Fetch::Place place(block_table, span.begin, span.end);
  Softmax softmax;
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const int row = rows.first + 8 * band + place_in_pair();
    const u16* head = out + Query(first_token, kv_head, row).index() * kWidth;
    load_query(softmax.bands[band], head, row < rows.end && span.begin < span.end);
  }
  fetch.load(keys, place, kv_head);

  // Each barrier publishes one tile, and shows that every warp has finished with the other.
#pragma unroll 1
  for (int key = span.begin; key < span.end; key += kKeys) {
    const bool attends = rows.see_any(key);
    fetch.store(key_tile);
    fetch.load(values, place, kv_head);
    place = {block_table, key + kKeys, span.end};
    __syncthreads();
    if (attends) softmax.score(key_tile, key, rows, scale);
    fetch.store(value_tile);
    fetch.load(keys, place, kv_head);
    __syncthreads();
    if (attends) softmax.add(value_tile);
  }

#pragma unroll
  for (int nth = 0; nth < 2 * kBands; ++nth) {
    const Band& band = softmax.bands[nth / 2];
    const int side = nth % 2, row = rows.first + nth / 2 * 8 + QuadPairSums::row(2 * side);
    const Query query(first_token, kv_head, row);
    float sum = band.row_sum(side);
    if (row >= rows.end) continue;
    // Padding attends to nothing, and a row may attend to nothing in a split. Its result is zero.
    const bool is_empty = sum == 0;
    if (splits > 1) {
      const i64 index = (query.index() - i64(offsets[first_sequence]) * kHeads) * splits + split;
      float2* partial = partials + index * (kWidth / 2);
      for_each_pair(band, side, is_empty ? 0 : __fdividef(v_scale, sum),
                    [&](u32 column, float2 y) { partial[column / 2] = y; });
      if (Band::column(0, 0) == 0) lses[index] = band.row_max[side] + (is_empty ? 0 : __log2f(sum));
    } else {
      if constexpr (SINKS) sum += two_to(sinks[query.head] * kLog2E - band.row_max[side]);
      const i64 gate_start = query.token * gate_row + i64(query.head) * gate_head;
      for_each_pair(band, side, __fdividef(v_scale, sum), [&](int column, float2 y) {
        if (GATED) y = gated(y, gate + gate_start + column);
        reinterpret_cast<u32&>(out[query.index() * kWidth + column]) =
            is_empty ? 0 : Float16::pack(y.x, y.y);
      });
    }
  }
}
