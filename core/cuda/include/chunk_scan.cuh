// What linear recurrences share when they scan a prompt in chunks, on top of squares.cuh.
//
// A chunk is as many tokens as a square has rows. A block keeps as many rows of a head's state in
// registers, in float32, and rounds only a copy of them for each chunk's products.
#pragma once
#include "approximate.cuh"
#include "squares.cuh"

constexpr int kChunk = kSide;

// Some tokens of a sequence, as rows of the batch. Past the sequence's end, `count` is below 1.
struct Tokens {
  i64 row;
  int count;

  static Tokens of_sequence(const int* offsets, int sequence) {
    return {offsets[sequence], offsets[sequence + 1] - offsets[sequence]};
  }
  Tokens chunk(int nth) const { return {row + nth * kChunk, min(count - nth * kChunk, kChunk)}; }
};

// A head's gates in one chunk. Every warp has them all, one token in each lane.
struct Steps {
  float strength;   // how strongly the token writes to the state
  float log_decay;  // to the base 2, summed from the start of the chunk through the token

  // Lanes past the end of a short chunk repeat its last token, so they add no decay. A chunk
  // past the end of the sequence reads that token too.
  void fetch(const float2* of_head, Tokens chunk) {
    const float2 pair = of_head[chunk.row + min(this_lane(), chunk.count - 1)];
    strength = pair.x, log_decay = pair.y;
  }

  float strength_of(int token) const { return __shfl_sync(kAllLanes, strength, token); }
  float log_decay_of(int token) const { return __shfl_sync(kAllLanes, log_decay, token); }

  // What is left at `token` of the state before the chunk.
  float decay_through(int token) const { return two_to(log_decay_of(token)); }

  // What is left at the token `to` of what the token `from` wrote. No exponent is above 0, so a
  // long decay can only underflow.
  float decay_between(int from, int to) const {
    const float exponent = log_decay_of(to) - log_decay_of(from);
    return from <= to ? two_to(fminf(exponent, 0)) : 0;
  }
};

inline float largest_of(const Eight& values, float largest = 0) {
#pragma unroll
  for (float value : values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// The largest value that any of LANES neighbouring lanes has.
template <int LANES>
inline float largest_among(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// A power of two in which values of any size are counted when they become float16 operands.
//
// The largest of them is then 256 to 512 units. Values 2^22 times smaller still keep all their
// digits, and values 127 times larger still fit.
struct Unit {
  float size;

  static Unit for_largest(float largest) {
    const u32 exponent = __float_as_uint(fmaxf(largest, 0x1p-100f)) & 0x7f800000;
    return {__uint_as_float(exponent) * 0x1p-8f};
  }

  uint4 round(const Eight& values) const {
    const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(size));
    Eight counted;
#pragma unroll
    for (int i = 0; i < 8; ++i) counted[i] = values[i] * inverse;
    return pack(counted);
  }
};

// Finds a whole block's unit, in shared memory. A barrier goes between the two calls.
struct alignas(16) BlockUnit {
  float by_warp[kSquareThreads / kWarp];

  void include(float largest) {
    largest = largest_among<kWarp>(largest);
    if (this_lane() == 0) by_warp[threadIdx.x / kWarp] = largest;
  }

  Unit get() const {
    return Unit::for_largest(fmaxf(fmaxf(by_warp[0], by_warp[1]), fmaxf(by_warp[2], by_warp[3])));
  }
};

// A block's rows of a state [value, key], whose keys are SQUARES squares wide.
template <int SQUARES>
class StateRows {
 public:
  // `nth` counts such blocks of rows in the whole pool. A new sequence's slot may hold anything.
  StateRows(float4* pool, i64 nth, bool is_new) {
    const Place own = Place::in_product();
    home_ = pool + 2 * ((nth * kSide + own.row) * SQUARES * kSidePieces + own.piece);
    if (is_new) return;
#pragma unroll
    for (int i = 0; i < SQUARES; ++i) load_eight(values_[i], home_ + 2 * kSidePieces * i);
  }

  float largest() const {
    float found = 0;
#pragma unroll
    for (const Eight& values : values_) found = largest_of(values, found);
    return found;
  }

  void round_to(Square* squares, Unit unit) const {
#pragma unroll
    for (int i = 0; i < SQUARES; ++i) squares[i][Place::in_product()] = unit.round(values_[i]);
  }

  // S <- decay S + written' keys. The state is no accumulator of the tensor cores, since they
  // truncate their sums, and that bias would add up over a long prompt.
  void advance(float decay, Square& written, Unit unit, Square* keys) {
#pragma unroll
    for (int i = 0; i < SQUARES; ++i) {
      SquareSums sums;
      sums.add_at_b(written, keys[i]);
      Eight added;
      sums.read(added);
#pragma unroll
      for (int j = 0; j < 8; ++j) values_[i][j] = decay * values_[i][j] + unit.size * added[j];
    }
  }

  void save() const {
#pragma unroll
    for (int i = 0; i < SQUARES; ++i) store_eight(home_ + 2 * kSidePieces * i, values_[i]);
  }

 private:
  float4* home_;
  Eight values_[SQUARES] = {};
};
