// Expert ids to slot ids, with exact LRU replacement, in one block.
//
// The order of use is kept as a log. Each resident expert has one live entry in it, and a use
// clears that and appends another. So the victims are simply the first live entries, and no call
// searches all the slots. A log that is nearly full is compacted.
#include "misses.cuh"

using u64 = unsigned long long;

constexpr int kNone = -1;

// Where an expert is. Each layer has a table with one of these for each expert.
struct alignas(8) Location {
  int slot;   // or kNowhere
  int entry;  // in the log, if it has a slot
};

// The part of the log that is in use. It has a live entry for every slot.
struct alignas(8) LogRange {
  int head, tail;
};

inline bool is_expert(int id) { return u32(id) < EXPERTS; }

struct Count {
  int before, total;
};

// Counts the threads with `yes`: those before this one, and all in the block. Every thread must
// call it.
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

// Moves the live entries to the front. An entry is read before any is written over it.
inline LogRange compact(Location** log, LogRange range) {
  int kept = 0;
  for (int first = range.head; first < range.tail; first += THREADS) {
    const int entry = first + threadIdx.x;
    Location* const location = entry < range.tail ? log[entry] : nullptr;
    const Count live = count(location);
    if (location) {
      location->entry = kept + live.before;
      log[kept + live.before] = location;
    }
    kept += live.total;
  }
  return {0, kept};
}

// slot_ids [routes] from ids [routes], and unless it is null, waves [WAVES, wave_stride].
// Within a call the hits count as used before the misses, and lower ids before higher ones.
extern "C" __global__ void __launch_bounds__(THREADS, 1) look_up(
    int* slot_ids, int* waves, int wave_stride, const int* ids, int routes, Location* locations,
    Location** log, int capacity, LogRange* in_use, MissList* miss_list, u64* hits_and_misses) {
  __shared__ int slot_of[EXPERTS];
  __shared__ int wave_of[EXPERTS];  // kNowhere for those that are not routed to
  __shared__ u16 missed[EXPERTS];
  const int thread = threadIdx.x;
  __builtin_assume(thread >= 0 && thread < THREADS);  // Otherwise loops that run once get unrolled.
  const auto mark = [](int id) {
    if (is_expert(id)) atomicExch(&wave_of[id], 0);
  };
  const auto append = [=](int entry, int expert, int slot) {
    locations[expert] = {slot, entry};
    log[entry] = locations + expert;
  };

  for (int expert = thread; expert < EXPERTS; expert += THREADS) wave_of[expert] = kNone;
  __syncthreads();
  await_previous_kernel();
  admit_next_kernel();

  // Reading the whole table, and not just the routed experts, makes this a single round trip.
  const int first_id = thread < routes ? ids[thread] : kNone;
  LogRange range = *in_use;
  for (int expert = thread; expert < EXPERTS; expert += THREADS)
    slot_of[expert] = locations[expert].slot;
  mark(first_id);
  for (int route = thread + THREADS; route < routes; route += THREADS) mark(ids[route]);
  __syncthreads();

  int hits = 0, misses = 0;
  for (int first = 0; first < EXPERTS; first += THREADS) {
    const int expert = first + thread;
    const bool is_routed = expert < EXPERTS && wave_of[expert] != kNone;
    const bool is_hit = is_routed && slot_of[expert] != kNone;
    const Count hit = count(is_hit), miss = count(is_routed && !is_hit);
    if (is_hit) {
      log[locations[expert].entry] = nullptr;
      append(range.tail + hits + hit.before, expert, slot_of[expert]);
    } else if (is_routed) {
      missed[misses + miss.before] = expert;
    }
    hits += hit.total;
    misses += miss.total;
  }
  __syncthreads();

  // The hits are past the old tail now. Enough live entries remain before it, since a whole layer
  // fits the slots.
  for (int served = 0; served < misses && range.head < range.tail;) {
    const int entry = range.head + thread;
    Location* const victim = entry < range.tail ? log[entry] : nullptr;
    const Count live = count(victim);
    const int nth = served + live.before;
    if (victim && nth < misses) {
      const int expert = missed[nth], slot = victim->slot;
      victim->slot = kNone;
      append(range.tail + hits + nth, expert, slot);
      miss_list->list[nth] = {expert, slot};
      slot_of[expert] = slot;
      wave_of[expert] = 1 + nth / misses_per_part(misses, WAVES - 1);
    }
    served += live.total;
    range.head += __syncthreads_count(entry < range.tail && nth < misses);
  }
  range.tail += hits + misses;

  for (int route = thread; route < routes; route += THREADS) {
    const int expert = ids[route], slot = is_expert(expert) ? slot_of[expert] : kNone;
    slot_ids[route] = slot;
    if (!waves) continue;
    const int own = is_expert(expert) ? wave_of[expert] : kNone;
    for (int wave = 0; wave < WAVES; ++wave)
      waves[i64(wave) * wave_stride + route] = wave == own ? slot : kNone;
  }

  if (range.tail + EXPERTS > capacity) range = compact(log, range);
  if (thread == 0) {
    *in_use = range;
    miss_list->count = misses;
    atomicAdd(&hits_and_misses[0], u64(hits));  // Unlike +=, this waits for no load.
    atomicAdd(&hits_and_misses[1], u64(misses));
  }
}
