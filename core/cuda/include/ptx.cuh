// The PTX that kernels need, under plain names. NVRTC has no standard headers to offer it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

#define HAS_PTX_8_6 (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208)

constexpr int kWarp = 32;
constexpr u32 kAllLanes = ~0u;

constexpr int divide_up(int total, int size) { return (total + size - 1) / size; }

// ---- The two 16-bit floats. A u32 holds a pair of them, the first in its low half. ----

struct Bfloat16 {
  static constexpr bool kIsBfloat16 = true;

  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static float2 unpack(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  static u32 multiply(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return multiply_add(a, b, 0x80008000);  // adding -0 keeps the sign of a zero
#endif
  }
  static u32 multiply_add(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
  }
};

struct Float16 {
  static constexpr bool kIsBfloat16 = false;

  static u32 pack(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
  }
  static float2 unpack(u32 pair) {
    float2 wide;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
    return wide;
  }
  static u32 multiply(u32 a, u32 b) {
    u32 pair;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
  }
  static u32 subtract(u32 a, u32 b) {
    u32 pair;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
  }
  static u32 multiply_add(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
  }
};

// One half of a pair, twice. The assembler folds this into the operand of a multiplication.
inline u32 both_low(u32 pair) {
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(pair));
  return pair;
}
inline u32 both_high(u32 pair) {
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(pair));
  return pair;
}

inline u32 rotate_left(u32 word, int bits) { return word << bits | word >> (-bits & 31); }

// (word & keep) | set. Left to itself, the compiler takes two instructions for two constants.
inline u32 keep_and_set(u32 word, u32 keep, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(keep), "r"(set));
  return word;
}

inline float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// ---- Dependent launch. Before sm_90 a kernel starts after the one ahead has ended anyway. ----

inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once a thread of every block has said so.
inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Shared memory. Copies to it and `Barrier` take sm_80 or later. ----

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// 16 bytes, or as many zeros without reading `from`.
inline void copy_async(void* to, const void* from, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A barrier among `threads` of the block. __syncthreads has the id 0.
inline void sync_some(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

// An mbarrier. Its phases alternate in parity, and each ends with the last of its arrivals.
struct Barrier {
  unsigned long long state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                 :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // Predicated, since a branch between two wgmmas makes the assembler run them one at a time.
  void arrive(bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
                 :: "r"(shared_address(this)), "r"(u32(wanted)) : "memory");
  }
  // Arrives once this thread's `copy_async`s have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :: "r"(shared_address(this)) : "memory");
  }
  void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait"  // which sleeps for a while
#else
#define POLL "mbarrier.test_wait"
#endif
    u32 ended;
    do {
      asm volatile("{ .reg .pred p; " POLL ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                   : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
    } while (!ended);
#undef POLL
  }
};

// A position in a ring of stages that barriers guard.
template <int SIZE>
struct Cursor {
  int stage = 0, parity = 0;

  void advance() {
    if (++stage == SIZE) stage = 0, parity ^= 1;
  }
};

// ---- From sm_90 on: the copy engine and clusters. ----

// True in one lane of a whole warp. The assembler knows that, and issues a bulk copy with no loop.
inline bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Orders ordinary accesses to shared memory before those of the copy engine and of wgmma.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Lets the producer refill a stage that this thread has loaded from. An arrival can overtake loads
// that are still queued, and so can the copy engine's writes, which the fence prevents.
inline void release_stage(Barrier& empty) {
  if (__CUDA_ARCH__ >= 900) fence_async_proxy();
  empty.arrive();
}

// Holds the barrier's phase open until the bytes have landed. Those read `once` leave L2 first.
inline void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier, bool once = true) {
  i64 policy;
  if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  asm volatile(
      "  mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;"
#if HAS_PTX_8_6  // the older form, on sm_120, becomes a call into the driver
      "  cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#else
      "  cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#endif
      "    [%0], [%1], %2, [%3], %4;"
      :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Orders no memory, so it does not wait for this thread's stores.
inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Also shows the others what this thread wrote to its block's shared memory.
inline void publish_to_cluster() {
#if HAS_PTX_8_6
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sync_cluster();
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");  // slower
#endif
}

// From the same place in the shared memory of the cluster's block `rank`; or zeros.
inline float4 load_from_block(int rank, const float4* place, bool wanted) {
  float4 value = {};
  asm volatile("{ .reg .pred p; .reg .b32 a; setp.ne.u32 p, %6, 0;"
               "  mapa.shared::cluster.u32 a, %4, %5;"
               "  @p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a]; }"
               : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
               : "r"(shared_address(place)), "r"(rank), "r"(u32(wanted)));
  return value;
}

// ---- On sm_90a, groups of four warps can trade registers. ----

template <int COUNT>
inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT>
inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}
