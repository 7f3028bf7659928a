// Copies of what a step reads once, from sm_80 on. Such bytes are evicted from L2 first, so that
// the code and the small tensors of the kernels in between are still there when their turn comes
// again.
#pragma once
#include "ptx.cuh"

inline i64 evict_first() {
  i64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Like `copy_async`, with the evict-first policy. Given a policy, ptxas 13.0 emits an illegal
// instruction if it can split a uniform part off the shared address. To prevent that, the address
// is ORed with the low bits of `from`, which are zeros.
inline void copy_once(void* to, const void* from, bool exists) {
  u32 address = shared_address(to);
  asm("lop3.b32 %0, %1, 15, %0, 0xea;" : "+r"(address) : "r"(u32(i64(from))));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :: "r"(address), "l"(from), "r"(exists ? 16 : 0), "l"(evict_first()) : "memory");
}

// Prefetches into L2, from sm_90 on. That is safe even while another kernel still writes these
// bytes.
template <int BYTES>
inline void prefetch_once(const void* from) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :: "l"(from), "n"(BYTES), "l"(evict_first()));
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are in flight.
template <int PENDING>
inline void await_groups() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
