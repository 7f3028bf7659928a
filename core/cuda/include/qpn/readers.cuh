// How a lane gets its column's record. `fetch` only starts loads, so that several can be in
// flight, and `record` then gives it in the form that the decoder takes.
#pragma once
#include "ptx.cuh"

// A tile is 32 outputs, here called columns, and a step is 32 inputs.
constexpr int kTile = 32, kStep = 32;

// A group's metadata is one record for each column of a tile, with no padding.
constexpr int kGroupBytes = kTile * RECORD_BYTES;

// For a format without records.
struct NoReader {
  void fetch(const u8* records, int column) {}
  u32 record(int column) const { return 0; }
};

template <class Record>
struct PlainReader {
  u32 value;

  void fetch(const u8* records, int column) {
    value = __ldg(reinterpret_cast<const Record*>(records) + column);
  }
  u32 record(int column) const { return value; }
};

// ---- Int4's records have 4 bytes or 3, and a decoder always gets the 4-byte form. ----

// Pairs of the float16 values 1024 and 64. The last bit of the lowest nibble is worth 1 in 1024,
// and that of the second nibble is in 64.
constexpr u32 k1024 = 0x64006400, k64 = 0x54005400;

// Converts a 3-byte record, given in the low bytes, to the 4-byte form: bias = h(-zero * scale).
inline u32 with_bias(u32 record) {
  const u32 minus_zero = Float16::subtract(k1024, keep_and_set(record, 0x00ff0000, k1024));
  return __byte_perm(record, Float16::multiply(minus_zero, both_low(record)), 0x7610);
}

#if RECORD_BYTES != 3

using Int4Reader = PlainReader<u32>;

#else

struct Int4Reader {
  u32 bytes[3];

  void fetch(const u8* records, int column) {
#pragma unroll
    for (int i = 0; i < 3; ++i) bytes[i] = __ldg(records + 3 * column + i);
  }
  u32 record(int column) const { return with_bias(bytes[0] | bytes[1] << 8 | bytes[2] << 16); }
};

// For a whole warp: 24 lanes load an aligned word of the 96 bytes each, and shuffles hand them out.
struct CooperativeReader {
  u32 word;

  void fetch(const u8* records, int column) {
    const int lane = threadIdx.x % kWarp;
    word = lane < kGroupBytes / 4 ? __ldg(reinterpret_cast<const u32*>(records) + lane) : 0;
  }
  // From the words with the record's first byte and its last, which may be the same word. The
  // last record is bytes 93 to 95, so it names word 23 twice and none beyond.
  u32 record(int column) const {
    const int first = 3 * column, last = first + 2;
    const u32 low = __shfl_sync(kAllLanes, word, first / 4);
    const u32 high = __shfl_sync(kAllLanes, word, last / 4);
    return with_bias(__funnelshift_r(low, high, first % 4 * 8));
  }
};

#endif
