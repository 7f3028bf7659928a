// A warp hands what it wrote to shared memory to the copy engine.
#pragma once
#include "ptx.cuh"

// It fences even if there are no bytes.
inline void store_bulk(void* to, const void* from, int bytes) {
  fence_async_proxy();
  __syncwarp();
  if (elect() && bytes > 0)
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 "cp.async.bulk.commit_group;"
                 :: "l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Until the warp's bytes have left shared memory.
inline void await_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}
