// Bulk (TMA) stores of what a warp has written to shared memory.
#pragma once
#include "ptx.cuh"

// Starts the store. The proxy fence is issued even if `bytes` is 0.
inline void store_bulk(void* to, const void* from, int bytes) {
  fence_async_proxy();
  __syncwarp();
  if (elect() && bytes > 0)
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 "cp.async.bulk.commit_group;"
                 :: "l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Waits until the warp's stores have read their shared memory.
inline void await_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}
