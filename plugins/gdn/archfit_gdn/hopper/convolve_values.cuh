// The causal convolution and its SiLU for V, applied to a consumer's operand registers. That spares
// V a trip through global memory.
#pragma once
#include "prepared.cuh"

static_assert(kTaps <= 4);

// A warp's 16 channels are the rows of its blocks, and a chunk's tokens the columns. So the tokens
// before a lane's pair are held by the three other lanes of its row.
class ValueConvolution {
  float taps[2][kTaps];
  u32 last[2];  // the pairs of the eight tokens before the chunk

 public:
  // Channels are numbered across all of qkv.
  ValueConvolution(const ConvInputs& conv_inputs, const float* all_taps, int first_channel) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = first_channel + row_of(i);
      const auto cached = [&](int back) -> u32 {
        const bool exists = back < kTaps && back <= conv_inputs.sequence.start;
        return exists ? reinterpret_cast<const u16*>(conv_inputs.cached(-back))[channel] : 0;
      };
      last[i] = cached(8 - column_of(0)) | cached(7 - column_of(0)) << 16;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) taps[i][tap] = all_taps[tap * 8 * kRowPieces + channel];
    }
  }

  // Convolves a chunk in place. Call it for the chunks in order.
  void operator()(Block (&blocks)[4]) {
    const u32 lane = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      u32 &own = blocks[i / 4][i % 4], &before = last[i % 2];
      const auto pair = [&](int back) {
        const u32 offered = lane + back < 4 ? own : before;
        return Value::unpack(__shfl_sync(kAllLanes, offered, lane - back, 4));
      };
      const float2 far = pair(2), near = pair(1), now = Value::unpack(own);
      const float x[] = {far.x, far.y, near.x, near.y, now.x, now.y};
      before = own;
      own = Value::pack(convolve_one(taps[i % 2], x + 5 - kTaps),
                        convolve_one(taps[i % 2], x + 6 - kTaps));
    }
  }

 private:
  static float convolve_one(const float (&taps)[kTaps], const float* x) {
    float sum = taps[0] * x[0];
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) sum += taps[tap] * x[tap];
    return silu(sum);
  }
};
