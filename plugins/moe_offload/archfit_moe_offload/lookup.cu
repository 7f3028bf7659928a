// Expert ids to slot ids, with exact LRU replacement, in one block.
//
// The order of use is kept as a log. Each resident expert has one entry in it, and a use strikes
// that out and appends another. So the victims are simply the first entries that still stand, and
// no call searches all the slots. A log that is nearly full is compacted.
#include "moves.cuh"

using u64 = unsigned long long;

constexpr int kNowhere = -1;

// Each layer has a table with one for each expert.
struct alignas(8) Home {
  int slot;   // or kNowhere
  int entry;  // in the log, if it has a slot
};

// The part of the log that is in use. It has a standing entry for every slot.
struct alignas(8) Span {
  int head, tail;
};

inline bool is_expert(int id) { return u32(id) < EXPERTS; }

struct Count {
  int before, total;
};

// Of the block's threads that say yes. All of them must call it.
inline Count count(bool yes) {
  __shared__ int of_warp[THREADS / kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const u32 votes = __ballot_sync(kAllLanes, yes);
  if (lane == 0) of_warp[warp] = __popc(votes);
  Count found = {__popc(votes & ((1u << lane) - 1)), __syncthreads_count(yes)};
#pragma unroll
  for (int other = 0; other < THREADS / kWarp; ++other)
    if (other < warp) found.before += of_warp[other];
  __syncthreads();
  return found;
}

// Moves the standing entries to the front. An entry is read before any is written over it.
inline Span compact(Home** log, Span span) {
  int kept = 0;
  for (int first = span.head; first < span.tail; first += THREADS) {
    const int entry = first + threadIdx.x;
    Home* const home = entry < span.tail ? log[entry] : nullptr;
    const Count standing = count(home);
    if (home) {
      home->entry = kept + standing.before;
      log[kept + standing.before] = home;
    }
    kept += standing.total;
  }
  return {0, kept};
}

// slot_ids [routes] from ids [routes], and unless it is null, waves [WAVES, wave_stride].
// Within a call the hits count as used before the misses, and lower ids before higher ones.
extern "C" __global__ void __launch_bounds__(THREADS, 1) look_up(
    int* slot_ids, int* waves, int wave_stride, const int* ids, int routes, Home* homes,
    Home** log, int capacity, Span* in_use, Moves* moves, u64* hits_and_misses) {
  __shared__ int slot_of[EXPERTS];
  __shared__ int wave_of[EXPERTS];  // kNowhere for those that are not routed to
  __shared__ u16 missed[EXPERTS];
  const int thread = threadIdx.x;
  __builtin_assume(thread >= 0 && thread < THREADS);  // or loops of one turn get unrolled
  const auto mark = [](int id) {
    if (is_expert(id)) atomicExch(&wave_of[id], 0);
  };
  const auto append = [=](int entry, int expert, int slot) {
    homes[expert] = {slot, entry};
    log[entry] = homes + expert;
  };

  for (int expert = thread; expert < EXPERTS; expert += THREADS) wave_of[expert] = kNowhere;
  __syncthreads();
  await_previous_kernel();
  admit_next_kernel();

  // Reading the whole table, and not just the routed experts, makes this a single round trip.
  const int first_id = thread < routes ? ids[thread] : kNowhere;
  Span span = *in_use;
  for (int expert = thread; expert < EXPERTS; expert += THREADS)
    slot_of[expert] = homes[expert].slot;
  mark(first_id);
  for (int route = thread + THREADS; route < routes; route += THREADS) mark(ids[route]);
  __syncthreads();

  int hits = 0, misses = 0;
  for (int first = 0; first < EXPERTS; first += THREADS) {
    const int expert = first + thread;
    const bool is_routed = expert < EXPERTS && wave_of[expert] != kNowhere;
    const bool is_hit = is_routed && slot_of[expert] != kNowhere;
    const Count hit = count(is_hit), miss = count(is_routed && !is_hit);
    if (is_hit) {
      log[homes[expert].entry] = nullptr;
      append(span.tail + hits + hit.before, expert, slot_of[expert]);
    } else if (is_routed) {
      missed[misses + miss.before] = expert;
    }
    hits += hit.total;
    misses += miss.total;
  }
  __syncthreads();

  // The hits are past the old tail now. Enough stand before it, as a whole layer fits the slots.
  for (int served = 0; served < misses && span.head < span.tail;) {
    const int entry = span.head + thread;
    Home* const victim = entry < span.tail ? log[entry] : nullptr;
    const Count standing = count(victim);
    const int nth = served + standing.before;
    if (victim && nth < misses) {
      const int expert = missed[nth], slot = victim->slot;
      victim->slot = kNowhere;
      append(span.tail + hits + nth, expert, slot);
      moves->list[nth] = {expert, slot};
      slot_of[expert] = slot;
      wave_of[expert] = 1 + nth / moves_per_part(misses, WAVES - 1);
    }
    served += standing.total;
    span.head += __syncthreads_count(entry < span.tail && nth < misses);
  }
  span.tail += hits + misses;

  for (int route = thread; route < routes; route += THREADS) {
    const int expert = ids[route], slot = is_expert(expert) ? slot_of[expert] : kNowhere;
    slot_ids[route] = slot;
    if (!waves) continue;
    const int own = is_expert(expert) ? wave_of[expert] : kNowhere;
    for (int wave = 0; wave < WAVES; ++wave)
      waves[i64(wave) * wave_stride + route] = wave == own ? slot : kNowhere;
  }

  if (span.tail + EXPERTS > capacity) span = compact(log, span);
  if (thread == 0) {
    *in_use = span;
    moves->count = misses;
    atomicAdd(&hits_and_misses[0], u64(hits));  // which, unlike +=, waits for no load
    atomicAdd(&hits_and_misses[1], u64(misses));
  }
}
