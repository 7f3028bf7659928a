// Y and S, chunk after chunk. Grid: (rows of the state, head, sequence from `first` on).
//
// Nothing bounds dt or the state, so every operand that involves either is counted in a `Unit`.
#include "layer.cuh"

// What a block reads of a chunk. It is fetched while the chunk before is multiplied.
struct Inputs : GroupInputs {
  FetchedSquares<1> x;
  Eight products;
  Steps steps;
};

// C B' * L. Each row has its own unit, so that a huge step costs the tokens before it no digits.
struct Scores {
  Square rounded;
  Unit units[kChunk];

  void store(const Eight& products, const Steps& steps) {
    const Place at = Place::in_copy();
    Eight scores;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int from = 8 * at.piece + i;
      scores[i] = products[i] * (steps.decay_between(from, at.row) * steps.strength_of(from));
    }
    const Unit unit = Unit::for_largest(largest_among<kSidePieces>(largest_of(scores)));
    rounded[at] = unit.round(scores);
    if (at.piece == 0) units[at.row] = unit;
  }
};

extern "C" __global__ void __launch_bounds__(kSquareThreads, 3)
scan(float4* y, const uint4* convolved, const float4* products, const float2* all_steps, int rows,
     float4* states, const float* skips, const int* offsets, const int* slots, const int* starts,
     int first) {
  __shared__ Square b[kStateSquares], c[kStateSquares], s[kStateSquares], x, written;
  __shared__ Scores scores;
  __shared__ BlockUnit state_units, written_units;

  const int head = blockIdx.y, group = head / (kHeads / kGroups), sequence = first + blockIdx.z;
  const Tokens prompt = Tokens::of_sequence(offsets, sequence);
  if (prompt.count == 0) return;
  const int part = head * kHeadSquares + blockIdx.x;  // which square of a row of X or Y
  const Place copied = Place::in_copy(), own = Place::in_product();
  const float skip = skips[head];

  Inputs next;
  const auto fetch = [&](Tokens chunk) {
    next.fetch(convolved, chunk, group);
    next.x.fetch(convolved + chunk.row * kRowPieces + part * kSidePieces, kRowPieces, chunk.count);
    // Rows past the end repeat the last one. They only make rows of Y that are not stored.
    const Place at = {min(copied.row, chunk.count - 1), copied.piece};
    load_eight(next.products, products + product_index(group, rows, chunk, at));
    next.steps.fetch(all_steps + i64(head) * rows, chunk);
  };
  fetch(prompt.chunk(0));
  StateRows<kStateSquares> state(states, i64(slots[sequence]) * kHeads * kHeadSquares + part,
                                 starts[sequence] == 0);

#pragma unroll 1
  for (int nth = 0; nth * kChunk < prompt.count; ++nth) {
    const Tokens chunk = prompt.chunk(nth);
    const Steps steps = next.steps;
    const float lasting = steps.decay_between(copied.row, kChunk - 1);
    const float weight = lasting * steps.strength_of(copied.row);
    Eight weighted;
    unpack(weighted, next.x.pieces[0]);
#pragma unroll
    for (float& value : weighted) value *= weight;
    written_units.include(largest_of(weighted));
    state_units.include(state.largest());
    __syncthreads();

    const Unit state_unit = state_units.get(), written_unit = written_units.get();
    state.round_to(s, state_unit);
    written[copied] = written_unit.round(weighted);
    scores.store(next.products, steps);
    next.b.store(b);
    next.c.store(c);
    next.x.store(&x);
    fetch(prompt.chunk(nth + 1));
    __syncthreads();

    SquareSums carried_sums, recent_sums;
#pragma unroll
    for (int i = 0; i < kStateSquares; ++i) carried_sums.add_a_bt(c[i], s[i]);
    recent_sums.add_a_b(scores.rounded, x);
    Eight carried, recent, result;
    carried_sums.read(carried);
    recent_sums.read(recent);
    unpack(result, x[own]);
    const float carried_unit = steps.decay_through(own.row) * state_unit.size;
    const float recent_unit = scores.units[own.row].size;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      result[i] = skip * result[i] + carried_unit * carried[i] + recent_unit * recent[i];
    const i64 piece = (chunk.row + own.row) * kOutPieces + part * kSidePieces + own.piece;
    if (own.row < chunk.count) store_eight(y + 2 * piece, result);

    state.advance(steps.decay_through(kChunk - 1), written, written_unit, b);
  }
  state.save();
}
