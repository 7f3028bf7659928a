// N, O and S, chunk after chunk. Grid: (rows of the state, value head, sequence from `first` on).
#include "layer.cuh"

// What a block reads of a chunk. It is fetched while the chunk before is multiplied.
struct Inputs : QueriesAndKeys {
  FetchedSquares<2> w_and_p;
  FetchedSquares<1> v;
  Steps steps;
};

extern "C" __global__ void __launch_bounds__(kSquareThreads, 3)
scan(uint4* out, const uint4* convolved, const uint4* matrices, const float2* all_steps, int rows,
     float4* states, const int* offsets, const int* slots, const int* starts, int first) {
  __shared__ Square q[kKeySquares], k[kKeySquares], s[kKeySquares], w_and_p[2], residuals;
  __shared__ BlockUnit block_unit;
  // These two replace operands that are no longer needed, so that three blocks fit a V100's SM.
  Square &corrections = q[0], &decayed = s[0];

  const int head = blockIdx.y, sequence = first + blockIdx.z;
  const Tokens prompt = Tokens::of_sequence(offsets, sequence);
  if (prompt.count == 0) return;
  const int part = head * kValueSquares + blockIdx.x;  // which square of a row of V or O
  const i64 of_head = i64(head) * rows;
  const Place own = Place::in_product();

  Inputs next;
  const auto fetch = [&](Tokens chunk) {
    next.fetch(convolved, chunk, head / kGroup);
    next.w_and_p.fetch(matrices + (of_head + chunk.row) * 2 * kSidePieces, 2 * kSidePieces,
                       chunk.count);
    next.v.fetch(convolved + chunk.row * kRowPieces + kValuesAt + part * kSidePieces, kRowPieces,
                 chunk.count, own);
    next.steps.fetch(all_steps + of_head, chunk);
  };
  fetch(prompt.chunk(0));
  StateRows<kKeySquares> state(states, i64(slots[sequence]) * kValueHeads * kValueSquares + part,
                               starts[sequence] == 0);

#pragma unroll 1
  for (int nth = 0; nth * kChunk < prompt.count; ++nth) {
    const Tokens chunk = prompt.chunk(nth);
    const Steps steps = next.steps;
    Eight v;
    unpack(v, next.v.pieces[0]);
    // Keys have the length 1, so no residual or correction is 64 times the largest value of S and
    // V. One unit therefore serves them all.
    block_unit.include(largest_of(v, state.largest()));
    __syncthreads();

    const Unit unit = block_unit.get();
    state.round_to(s, unit);
    next.q.store(q);
    next.k.store(k);
    next.w_and_p.store(w_and_p);
    fetch(prompt.chunk(nth + 1));
    __syncthreads();

    SquareSums ks_sums, qs_sums;
#pragma unroll
    for (int i = 0; i < kKeySquares; ++i) {
      ks_sums.add_a_bt(k[i], s[i]);
      qs_sums.add_a_bt(q[i], s[i]);
    }
    Eight ks, qs;
    ks_sums.read(ks);
    qs_sums.read(qs);
    const float carried = steps.decay_through(own.row);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] -= carried * unit.size * ks[i];
    residuals[own] = unit.round(v);
    __syncthreads();

    SquareSums n_sums;
    n_sums.add_a_b(w_and_p[0], residuals);
    Eight n;
    n_sums.read(n);
    corrections[own] = pack(n);
    const float lasting = steps.decay_between(own.row, kChunk - 1);
#pragma unroll
    for (float& value : n) value *= lasting;
    decayed[own] = pack(n);
    __syncthreads();

    SquareSums o_sums;
    o_sums.add_a_b(w_and_p[1], corrections);
    Eight o;
    o_sums.read(o);
#pragma unroll
    for (int i = 0; i < 8; ++i) o[i] = unit.size * (o[i] + carried * qs[i]);
    if (own.row < chunk.count)
      out[(chunk.row + own.row) * kOutPieces + part * kSidePieces + own.piece] = pack(o);

    state.advance(steps.decay_through(kChunk - 1), decayed, unit, k);
  }
  state.save();
}
