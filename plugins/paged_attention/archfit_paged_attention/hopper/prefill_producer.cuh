// A warp that fills one of the four tiles, again and again: the keys or the values of one stage.
#pragma once
#include "prefill_block.cuh"

struct Producer {
  static constexpr int kPages = kKeys / kPage, kPagePieces = kPage * kCachedPieces;

  Tile<kKeys>& tile;
  Handshake& handshake;
  const Work& work;
  const uint4* pool;
  const int* block_table;

  void run(int stage) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int nth = stage, parity = 1; nth < work.tiles; nth += kStages, parity ^= 1) {
      const int own_page = work.first_key(nth) / kPage + lane;
      const bool exists = own_page >= work.begin / kPage && own_page * kPage < work.end;
      const int id = lane < kPages && exists ? block_table[own_page] : 0;
      handshake.empty.wait(parity);
#pragma unroll 1
      for (int page = 0; page < kPages; ++page)
        fetch(page, __shfl_sync(kAllLanes, id, page), work.first_key(nth) + page * kPage);
      await_copies();
      if constexpr (kFp8) widen_in_place();
      fence_async_proxy();
      handshake.full.arrive();
    }
  }

 private:
  // Where the lane's ith piece of a page goes. A piece of FP8 goes to the first of the two that it
  // will fill, which no other lane touches.
  static int token_of(int i) { return i / kCachedPieces + threadIdx.x % kWarp / kCachedPieces; }
  uint4& place(int page, int i, int half = 0) const {
    const u32 piece = threadIdx.x % kWarp % kCachedPieces;
    u32 first = tile.index(token_of(0), kFp8 ? 2 * piece : piece) + page * kPage * 8;
    pin(first);  // Otherwise each address gets a register of its own, and a producer has few.
    const int line = i / kCachedPieces;
    return tile.pieces[(first ^ line % 8 ^ half) + line * 8];
  }

  // Tokens that no row attends to may be NaN in the cache, so they become zeros.
  void fetch(int page, i64 id, int first) const {
    const uint4* from = pool + (id * kKvHeads + work.kv_head) * kPagePieces + threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kPagePieces; i += kWarp) {
      bool attended = first + token_of(i) < work.end;
      if constexpr (kWindow > 0) attended &= first + token_of(i) >= work.begin;
      copy_async(&place(page, i), from + i, attended);
    }
  }

  void widen_in_place() const {
    constexpr int kAtOnce = 2;  // more would spill
    const auto widen_two = [](u32 first, u32 second) -> uint4 {
      return {e4m3_to_float16(first), e4m3_to_float16(first >> 16),
              e4m3_to_float16(second), e4m3_to_float16(second >> 16)};
    };
#pragma unroll 1
    for (int page = 0; page < kPages; ++page) {
#pragma unroll
      for (int first = 0; first < kPagePieces; first += kAtOnce * kWarp) {
        uint4 bytes[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) bytes[j] = place(page, first + j * kWarp);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          place(page, first + j * kWarp, 0) = widen_two(bytes[j].x, bytes[j].y);
          place(page, first + j * kWarp, 1) = widen_two(bytes[j].z, bytes[j].w);
        }
      }
    }
  }
};
