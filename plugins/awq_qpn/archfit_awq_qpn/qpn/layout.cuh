// The layout of a packed matrix, and its decoding to float16.
//
// A tile is 32 outputs, here called columns, and a step is 32 inputs. A matrix is its codes,
// [tiles][steps], and its records, [tiles][groups]. In a bank one expert's tiles follow another's.
#pragma once
#include "ptx.cuh"

constexpr int kTile = 32, kStep = 32;
constexpr int kWordInputs = 8, kStepWords = kStep / kWordInputs;

struct Codes {
  uint4 columns[kTile];
};

// A group's metadata: one record for each column, with no padding. A record is a float16 scale, and
// then a float16 bias or a byte with the zero point.
struct Records {
  u32 words[kTile * RECORD_BYTES / 4];
};

struct Matrix {
  const Codes* codes;
  const Records* records;
  int steps, groups;

  Matrix from_tile(i64 tile) const {
    return {codes + tile * steps, records + tile * groups, steps, groups};
  }
  int group_steps() const { return steps / groups; }
};

// The bit offset of an input's code in its word. Neighbours are 16 bits apart, so that one mask
// exposes a pair.
constexpr int shift_of(int input) { return input % 2 * 16 + input / 2 * 4; }

// Pairs of the float16 values 1024 and 64. The last bit of the lowest nibble is worth 1 in 1024,
// and that of the second nibble is in 64.
constexpr u32 k1024 = 0x64006400, k64 = 0x54005400;

// Converts a 3-byte record, given in the low bytes, to the 4-byte form: bias = h(-zero * scale).
inline u32 with_bias(u32 record) {
  const u32 minus_zero = Float16::subtract(k1024, keep_and_set(record, 0x00ff0000, k1024));
  return __byte_perm(record, Float16::multiply(minus_zero, both_low(record)), 0x7610);
}

// A word's eight weights, in order: h(code * scale + bias), rounded once.
inline uint4 decode(u32 word, u32 record) {
  const auto pair = [=](u32 bits, u32 nibbles, u32 offset) {
    const u32 codes = Float16::subtract(keep_and_set(bits, nibbles, offset), offset);
    return Float16::multiply_add(codes, both_low(record), both_high(record));
  };
  return {pair(word, 0x000f000f, k1024), pair(word, 0x00f000f0, k64),
          pair(word >> 8, 0x000f000f, k1024), pair(word >> 8, 0x00f000f0, k64)};
}
