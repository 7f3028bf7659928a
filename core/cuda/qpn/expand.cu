// Writing a matrix out in float16, for the batches that cuBLAS serves better.
#define VALUE Float16
#include "pieces.cuh"
#include "qpn/layout.cuh"

// The threads that take one step of a tile. Each has eight weights.
constexpr int kStepThreads = kTile * kStepOctets;

inline int column_of_thread() { return threadIdx.x / kStepOctets % kTile; }
inline int octet_of_thread() { return threadIdx.x % kStepOctets; }

// This thread's weights of a step, with all their scales.
inline void dequantize(Eight& weights, const Matrix& matrix, i64 tile, int step) {
  const int column = column_of_thread(), nth = octet_of_thread();
  Decoder::Reader reader;
  reader.fetch(matrix.records_of(tile) + step / matrix.group_steps * kGroupBytes, column);
  const u32 record = reader.record(column);
  unpack(weights, Decoder::decode(matrix.codes_of(tile)[step].octet(column, nth), record, nth));
  const float of_group = Decoder::sum_scale(record), of_column = matrix.scale_of(tile, column);
#pragma unroll
  for (int i = 0; i < 8; ++i) weights[i] = weights[i] * of_group * of_column;
}

// peaks [tiles, kStepThreads]: the largest magnitude that each thread finds in its block's tile.
extern "C" __global__ void find_peaks(float* peaks, MATRIX_PARAMETERS) {
  float peak = 0;
  Eight weights;
  for (int step = 0; step < steps; ++step) {
    dequantize(weights, MATRIX, blockIdx.x, step);
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fabsf(weights[i]));
  }
  peaks[blockIdx.x * kStepThreads + threadIdx.x] = peak;
}

// out [the grid's second axis * 32, steps * 32]: the tiles from `first` on, times `lift`.
extern "C" __global__ void expand(uint4* out, int first, float lift, MATRIX_PARAMETERS) {
  const int step = (blockIdx.x * blockDim.x + threadIdx.x) / kStepThreads;
  if (step >= steps) return;
  Eight weights;
  dequantize(weights, MATRIX, first + blockIdx.y, step);
#pragma unroll
  for (int i = 0; i < 8; ++i) weights[i] *= lift;
  const i64 row = blockIdx.y * kTile + column_of_thread();
  out[(row * steps + step) * kStepOctets + octet_of_thread()] = pack(weights);
}
