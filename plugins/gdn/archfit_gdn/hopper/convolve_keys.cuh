// The causal convolution and its SiLU, for a head of q or k in one chunk. A thread takes a piece of
// a run of tokens, so that it reads most inputs once. Heads count through all of qkv.
#pragma once
#include "prepared.cuh"
#include "streaming.cuh"

constexpr int kRun = 8, kWindow = kTaps - 1 + kRun;
static_assert(kTaps <= kRun && kRun * kTeam == kChunk * kHeadPieces);

using Inputs = uint4[kWindow][kTeam];  // a thread reads only those that it fetched

struct Share {
  u32 piece, first;

  Share() {
    u32 thread = threadIdx.x;
    pin(thread);  // or the compiler keeps dozens of addresses from one head to the next, and spills
    piece = thread % kHeadPieces, first = thread / kHeadPieces * kRun;
  }
};

struct KeyConvolution {
  Inputs& inputs;
  const History& history;
  const float4* all_taps;  // [taps][channels]
  int chunk;

  void fetch(int head, Share share) const {
    const int column = head * kHeadPieces + share.piece;
    const int first = chunk * kChunk + share.first - (kTaps - 1);
    const uint4* row = history.given(first) + column;
#pragma unroll
    for (int i = 0; i < kWindow; ++i, row += history.stride) {
      const int nth = first + i;
      const bool is_past = i < kTaps - 1 && nth < 0;
      copy_once(&inputs[i][threadIdx.x], is_past ? history.kept(nth) + column : row,
                is_past ? history.sequence.start + nth >= 0 : nth < history.sequence.count);
    }
  }

  // Of the head that was fetched, past the sequence's end too. `then` may fetch the next one.
  template <class Then>
  void run(Eight (&y)[kRun], int head, Share share, Then then) const {
    Eight taps[kTaps], x[kWindow];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      load_eight(taps[tap], all_taps + 2 * (tap * kRowPieces + head * kHeadPieces + share.piece));
    await_copies();
    uint4 raw[kWindow];
#pragma unroll
    for (int i = 0; i < kWindow; ++i) raw[i] = inputs[i][threadIdx.x];
    then();
#pragma unroll
    for (int i = 0; i < kWindow; ++i) unpack(x[i], raw[i]);
#pragma unroll
    for (int i = 0; i < 8 * kRun; ++i) {
      const int token = i / 8, channel = i % 8;
      float sum = taps[0][channel] * x[token][channel];
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap) sum += taps[tap][channel] * x[token + tap][channel];
      y[token][channel] = silu(sum);
    }
  }
};
