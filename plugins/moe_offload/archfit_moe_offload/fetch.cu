// Pulls missed experts out of mapped host memory, all banks in one launch.
//
// The work is a list of pieces: by move, then by bank, then by place. Warps take them in turn, so
// even a single expert is spread over the whole grid.
#include "moves.cuh"

using Vector = uint4;
constexpr int kVectorBytes = sizeof(Vector);
static_assert(PIECE_BYTES == kWarp * kVectorBytes, "a piece is one load of a warp");

struct Bank {
  const u8* host;  // [experts, pieces * PIECE_BYTES]
  u8* slots;       // [slots, bytes]
  i64 bytes;
  int pieces;
};

// A lane's share of a piece.
struct Share {
  const Vector* from;
  u8* to;
  int bytes;  // fewer than a vector's, or none, at the end of an expert
};

inline Share share_of(const Bank* bank, Move move, int piece) {
  for (; piece >= bank->pieces; ++bank) piece -= bank->pieces;
  const i64 offset = i64(piece) * PIECE_BYTES + threadIdx.x % kWarp * kVectorBytes;
  const u8* from = bank->host + i64(move.expert) * bank->pieces * PIECE_BYTES + offset;
  u8* to = bank->slots + move.slot * bank->bytes + offset;
  const int bytes = max(i64(0), min(bank->bytes - offset, i64(kVectorBytes)));
  return {reinterpret_cast<const Vector*>(from), to, bytes};
}

inline void store(const Share& share, Vector value) {
  if (share.bytes == kVectorBytes && reinterpret_cast<i64>(share.to) % kVectorBytes == 0) {
    *reinterpret_cast<Vector*>(share.to) = value;
    return;
  }
  const u32 words[] = {value.x, value.y, value.z, value.w};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i)
    if (i < share.bytes) share.to[i] = words[i / 4] >> i % 4 * 8;
}

// One of `parts` parts of the moves. hosts, slots and bytes are [BANKS], and `pieces` is the number
// that an expert has in all of them.
extern "C" __global__ void __launch_bounds__(THREADS) fetch(
    const Moves* moves, int part, int parts, const u8* const* hosts, u8* const* slots,
    const i64* bytes, int pieces) {
  await_previous_kernel();
  const int total = moves->count, most = total ? moves_per_part(total, parts) : 0;
  const int first = part * most, count = min(most, total - first);
  if (count <= 0) {
    // Only now, since a successor may take the banks for constants and read them before its wait.
    admit_next_kernel();
    return;
  }

  // In global memory, these would be read from behind the slow loads of other warps.
  __shared__ Bank banks[BANKS];
  __shared__ Move list[EXPERTS];
#pragma unroll 1
  for (int i = threadIdx.x; i < BANKS; i += THREADS)
    banks[i] = {hosts[i], slots[i], bytes[i], int((bytes[i] + PIECE_BYTES - 1) / PIECE_BYTES)};
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) list[i] = moves->list[first + i];
  __syncthreads();

  const u32 warps = gridDim.x * (THREADS / kWarp), end = u32(count) * pieces;
  for (u32 next = (blockIdx.x * THREADS + threadIdx.x) / kWarp; next < end;) {
    Share shares[UNROLL] = {};
    Vector values[UNROLL] = {};
#pragma unroll
    for (int i = 0; i < UNROLL; ++i, next += warps)
      if (next < end) shares[i] = share_of(banks, list[next / pieces], next % pieces);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (shares[i].bytes) values[i] = __ldg(shares[i].from);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (shares[i].bytes) store(shares[i], values[i]);
  }
  __threadfence();  // leaving admits the successor too
}
