// The causal convolution and its SiLU, for a head of q or k in one chunk. A thread takes one
// 16-byte piece of several consecutive tokens, so that it reads most inputs once. Heads are
// numbered across all of qkv.
#pragma once
#include "prepared.cuh"
#include "streaming.cuh"

constexpr int kRun = 8, kWindow = kTaps - 1 + kRun;
static_assert(kTaps <= kRun && kRun * kWarpgroup == kChunk * kHeadPieces);

using Inputs = uint4[kWindow][kWarpgroup];  // a thread reads only those that it fetched

struct ThreadSlice {
  u32 piece, first;

  ThreadSlice() {
    u32 thread = threadIdx.x;
    pin(thread);  // Otherwise the compiler keeps dozens of addresses between heads, and spills.
    piece = thread % kHeadPieces, first = thread / kHeadPieces * kRun;
  }
};

struct KeyConvolution {
  Inputs& inputs;
  const ConvInputs& conv_inputs;
  const float4* all_taps;  // [taps][channels]
  int chunk;

  void fetch(int head, ThreadSlice slice) const {
    const int column = head * kHeadPieces + slice.piece;
    const int first = chunk * kChunk + slice.first - (kTaps - 1);
    const uint4* row = conv_inputs.current(first) + column;
#pragma unroll
    for (int i = 0; i < kWindow; ++i, row += conv_inputs.stride) {
      const int nth = first + i;
      const bool is_past = i < kTaps - 1 && nth < 0;
      copy_once(&inputs[i][threadIdx.x], is_past ? conv_inputs.cached(nth) + column : row,
                is_past ? conv_inputs.sequence.start + nth >= 0 : nth < conv_inputs.sequence.count);
    }
  }

  // Convolves the head that was fetched, including rows past the sequence's end. `then` is called
  // once the inputs are in registers, so it may fetch the next head.
  template <class Then>
  void run(Eight (&y)[kRun], int head, ThreadSlice slice, Then then) const {
    Eight taps[kTaps], x[kWindow];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      load_eight(taps[tap], all_taps + 2 * (tap * kRowPieces + head * kHeadPieces + slice.piece));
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
