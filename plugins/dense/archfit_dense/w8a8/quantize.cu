// The norm and the rounding of x as a launch of their own. It has a block for each row, and for
// each row of zeros that fills up the last block of tokens.
#include "rounding.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS) quantize(
    Line* lines, float* scales, int block_tokens, const uint4* x, int x_stride, int tokens,
    const float4* gains, float eps, const float* static_scale) {
  using Quantizer = RowQuantizer<ROW_INPUTS, NORMS, ROW_THREADS>;
  constexpr int kSteps = divide_up(ROW_INPUTS, kStepInputs);
  __shared__ Quantizer::Scratch scratch;
  admit_next_kernel();
  Quantizer quantizer({gains, eps, static_scale});
  const u32 token = blockIdx.x, within = token % block_tokens;
  const i64 first_line = i64(token - within) * kSteps + within;
  await_previous_kernel();

  const uint4* row = token < tokens ? x + i64(token) * (x_stride / 8) : nullptr;
  quantizer.run(row, 0, kSteps, scratch, [&](int step, int place, uint2 codes, float scale) {
    const i64 line = first_line + step * block_tokens;
    reinterpret_cast<uint2*>(lines[line])[place ^ (token % 8 * 2)] = codes;
    if (place == 0) scales[line] = scale;
  });
}
