// Pulls missed experts out of mapped host memory, all banks in one launch.
//
// The work is a list of pieces: by miss, then by bank, then by offset. Warps take them round-robin,
// so even a single expert is spread over the whole grid.
#include "misses.cuh"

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
struct LaneCopy {
  const Vector* from;
  u8* to;
  int bytes;  // fewer than a vector's, or none, at the end of an expert
};

inline LaneCopy copy_of(const Bank* bank, Miss miss, int piece) {
  for (; piece >= bank->pieces; ++bank) piece -= bank->pieces;
  const i64 offset = i64(piece) * PIECE_BYTES + threadIdx.x % kWarp * kVectorBytes;
  const u8* from = bank->host + i64(miss.expert) * bank->pieces * PIECE_BYTES + offset;
  u8* to = bank->slots + miss.slot * bank->bytes + offset;
  const int bytes = max(i64(0), min(bank->bytes - offset, i64(kVectorBytes)));
  return {reinterpret_cast<const Vector*>(from), to, bytes};
}

inline void store(const LaneCopy& copy, Vector value) {
  if (copy.bytes == kVectorBytes && reinterpret_cast<i64>(copy.to) % kVectorBytes == 0) {
    *reinterpret_cast<Vector*>(copy.to) = value;
    return;
  }
  const u32 words[] = {value.x, value.y, value.z, value.w};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i)
    if (i < copy.bytes) copy.to[i] = words[i / 4] >> i % 4 * 8;
}

// Fetches one of `parts` parts of the misses. hosts, slots and bytes are [BANKS], and `pieces` is
// the number that an expert has in all the banks together.
extern "C" __global__ void __launch_bounds__(THREADS) fetch(
    const MissList* miss_list, int part, int parts, const u8* const* hosts, u8* const* slots,
    const i64* bytes, int pieces) {
  await_previous_kernel();
  const int total = miss_list->count, most = total ? misses_per_part(total, parts) : 0;
  const int first = part * most, count = min(most, total - first);
  if (count <= 0) {
    // This may come only when there is nothing to copy, since the next kernel may treat the banks
    // as constant and read them before its own wait.
    admit_next_kernel();
    return;
  }

  // These are staged in shared memory, since global reads would queue behind other warps' slow
  // loads from the host.
  __shared__ Bank banks[BANKS];
  __shared__ Miss list[EXPERTS];
#pragma unroll 1
  for (int i = threadIdx.x; i < BANKS; i += THREADS)
    banks[i] = {hosts[i], slots[i], bytes[i], int((bytes[i] + PIECE_BYTES - 1) / PIECE_BYTES)};
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) list[i] = miss_list->list[first + i];
  __syncthreads();

  const u32 warps = gridDim.x * (THREADS / kWarp), end = u32(count) * pieces;
  for (u32 next = (blockIdx.x * THREADS + threadIdx.x) / kWarp; next < end;) {
    LaneCopy copies[UNROLL] = {};
    Vector values[UNROLL] = {};
#pragma unroll
    for (int i = 0; i < UNROLL; ++i, next += warps)
      if (next < end) copies[i] = copy_of(banks, list[next / pieces], next % pieces);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (copies[i].bytes) values[i] = __ldg(copies[i].from);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (copies[i].bytes) store(copies[i], values[i]);
  }
  __threadfence();  // Exiting also lets the next kernel launch.
}
