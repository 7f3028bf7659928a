// A tile of keys or values, and its way from the paged cache into shared memory.
//
// These cards cannot copy asynchronously. So a tile is loaded into registers while the block
// multiplies the one before, and is stored afterwards.
#pragma once
#include "e4m3.cuh"
#include "work.cuh"

// A step is 32 of a head's values: a piece of eight for each quad pair. Zeros fill up the last.
constexpr int kSteps = divide_up(kWidth, 32), kPieces = kWidth / 8, kPaddedPieces = 4 * kSteps;

// Shared memory serves 32 bytes of each of four neighbouring tokens at once. With two spare pieces
// after each token, those lie in different banks.
using Tile = uint4[kKeys][kPaddedPieces + 2];

#if KV_FP8
using CachedPiece = uint2;

inline uint4 widen(uint2 piece) { return widen_e4m3(piece); }
#else
using CachedPiece = uint4;

inline uint4 widen(uint4 piece) { return piece; }
#endif

// A thread's share of a tile. It is all of one token, so it takes one entry of the block table.
class Fetch {
  static constexpr int kTokenThreads = kWarps * kWarp / kKeys;
  static constexpr int kLoads = divide_up(kPaddedPieces, kTokenThreads);

  CachedPiece pieces[kLoads];

  static int piece(int i) { return i * kTokenThreads + threadIdx.x % kTokenThreads; }

  // Swapping the lowest two bits puts tokens that are stored at once into different banks.
  static int token() {
    const u32 nth = threadIdx.x / kTokenThreads;
    return (nth & ~3) | (nth & 1) << 1 | (nth & 2) >> 1;
  }

 public:
  // Where this thread's token of a tile is.
  struct Place {
    int page, in_page;

    // A token past the span may be NaN in the cache, or have no page. It gets the page -1.
    Place(const int* block_table, int first_key, int end) {
      const u32 position = first_key + token();
      page = position < end ? block_table[position / kPage] : -1;
      in_page = position % kPage;
    }
  };

  void load(const CachedPiece* pool, Place place, int kv_head) {
    pool += ((i64(place.page) * kKvHeads + kv_head) * kPage + place.in_page) * kPieces;
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      pieces[i] = place.page >= 0 && piece(i) < kPieces ? pool[piece(i)] : CachedPiece{};
  }

  void store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (piece(i) < kPaddedPieces) tile[token()][piece(i)] = widen(pieces[i]);
  }
};
