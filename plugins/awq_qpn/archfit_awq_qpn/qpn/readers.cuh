// How a lane gets its column's record. `fetch` only starts loads, so that several can be in
// flight, and `record` then gives the 4-byte form whichever one is stored.
#pragma once
#include "layout.cuh"

#if RECORD_BYTES == 4

struct ScalarReader {
  u32 word;

  void fetch(const Records* records, int column) { word = __ldg(records->words + column); }
  u32 record(int column) const { return word; }
};

#else

struct ScalarReader {
  u32 bytes[3];

  void fetch(const Records* records, int column) {
    const u8* first = reinterpret_cast<const u8*>(records) + 3 * column;
#pragma unroll
    for (int i = 0; i < 3; ++i) bytes[i] = __ldg(first + i);
  }
  u32 record(int column) const { return with_bias(bytes[0] | bytes[1] << 8 | bytes[2] << 16); }
};

// For a whole warp: 24 lanes load an aligned word of the 96 bytes each, and shuffles hand them out.
struct CooperativeReader {
  u32 word;

  void fetch(const Records* records, int column) {
    const int lane = threadIdx.x % kWarp;
    word = lane < sizeof(Records) / 4 ? __ldg(records->words + lane) : 0;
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
