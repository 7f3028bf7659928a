// The tokens that a decode step adds, as one thread block of `merge` sees them: their scores, their
// values, and their way into the cache.
//
// The block has one head of kOwnRows neighbouring rows of a sequence. Tokens go by their age, which
// counts back from the last of those rows. So the block's own rows are the youngest, and it never
// reads a later row.
#pragma once
#include "norm_rope.cuh"
#include "splits.cuh"

constexpr int kOwnRows = MERGED_ROWS;
static_assert(kRows % kOwnRows == 0);
constexpr bool kNormsValues = V_NORMS;
constexpr float kValueEps = V_EPS;

constexpr int smaller(int a, int b) { return a < b ? a : b; }

constexpr int kReach = kWindow ? smaller(kWindow, kRows) : kRows;  // the most that one row sees
constexpr int kAges = smaller(kOwnRows - 1 + kReach, kRows);  // the most that the block's rows see
// So many warps share the keys, and each takes its keys in turns. Other warps repeat their work.
constexpr int kScorers = smaller(kWidth / 2 / kWarp, kAges), kTurns = divide_up(kAges, kScorers);

#if KV_FP8
using Cached = u8;
#else
using Cached = u16;
#endif

inline Cached to_cached(float value, float scale) {
  return kFp8 ? to_e4m3(value / scale) : narrow(value);
}

inline float from_cached(Cached bits, float scale) {
  return kFp8 ? Float16::unpack(e4m3_to_float16(bits)).x * scale : widen(bits);
}

// Loads this thread's two values. It bypasses L1, which may be stale until the kernel has waited.
inline u32 load_pair(const u16* head) {
  return __ldcg(head + 2 * threadIdx.x) | u32(__ldcg(head + 2 * threadIdx.x + 1)) << 16;
}

// Applies the weightless RMS norm to this thread's two values of a head. Each warp reads the whole
// head, so that no warp waits for another.
inline float2 norm_value(float2 value, const u16* head) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float x = widen(__ldcg(head + NormRope::index(i)));
    squares += x * x;
  }
  const float scale = inverse_rms(squares, kValueEps);
  return {value.x * scale, value.y * scale};
}

// Where the tokens are. An age from before this step stands for the sequence's first row, so that
// no load needs a branch.
struct Rows {
  int last = (blockIdx.y + 1) * kOwnRows - 1;
  int oldest = kOwnRows == kRows ? kRows - 1 : last % kRows;  // the age of the sequence's first row
  int last_position;

  explicit Rows(const int* positions) : last_position(positions[last]) {}

  int row(int age) const { return last - min(age, oldest); }
  int position(int age) const { return last_position - min(age, oldest); }
};

// Where the block's own rows go in the cache. They lie in at most two pages.
struct Places {
  int kv_head, last_position;
  i64 last_page, first_page;

  Places(const Rows& rows, const int* block_table, int kv_head)
      : kv_head(kv_head), last_position(rows.last_position),
        last_page(block_table[last_position / kPage]),
        first_page(block_table[(last_position + 1 - kOwnRows) / kPage]) {}

  i64 of(int age) const {
    const i64 page = age > last_position % kPage ? first_page : last_page;
    return ((page * kKvHeads + kv_head) * kPage + (last_position - age) % kPage) * kWidth;
  }
};

// This thread's two values of every token, as the cache holds them.
struct NewValues {
  u32 loaded[kAges];
  Cached pairs[kAges][2];

  NewValues(const Rows& rows, Heads v, int kv_head) {
#pragma unroll
    for (int age = 0; age < kAges; ++age) loaded[age] = load_pair(v.at(rows.row(age), kv_head));
  }

  void prepare(const Rows& rows, Heads v, int kv_head, float scale) {
#pragma unroll
    for (int age = 0; age < kAges; ++age) {
      float2 value = Value::unpack(loaded[age]);
      if constexpr (kNormsValues) value = norm_value(value, v.at(rows.row(age), kv_head));
      pairs[age][0] = to_cached(value.x, scale), pairs[age][1] = to_cached(value.y, scale);
    }
  }

  float2 of(int age, float scale) const {
    return {from_cached(pairs[age][0], scale), from_cached(pairs[age][1], scale)};
  }

  void append(Cached* pool, const Places& places, bool is_wanted) const {
#pragma unroll
    for (int age = 0; age < kOwnRows; ++age) {
      Cached* pair = pool + places.of(age) + 2 * threadIdx.x;
      if (is_wanted) pair[0] = pairs[age][0], pair[1] = pairs[age][1];
    }
  }
};

// This warp's share of the keys, as the cache holds them.
struct NewKeys {
  NormRope::Input loaded[kTurns];
  Cached keys[kTurns][kPerLane];

  static int age(int turn) { return turn * kScorers + threadIdx.x / kWarp % kScorers; }
  static bool is_repeated() { return threadIdx.x >= kScorers * kWarp; }

  NewKeys(const Rows& rows, Heads k, int kv_head) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      loaded[turn] = NormRope::load(k.at(rows.row(age(turn)), kv_head));
  }

  void prepare(const Rows& rows, const float* gains, float eps, const float* frequencies,
               float scale) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      float key[kPerLane];
      NormRope(gains, eps, frequencies, rows.position(age(turn)))(key, loaded[turn]);
      hadamard(key, 1.f / 8);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[turn][i] = to_cached(key[i], scale);
    }
  }

  float dot(int turn, const float (&query)[kPerLane], float scale) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      sum += widen(narrow(query[i])) * from_cached(keys[turn][i], scale);
    return warp_sum(sum);
  }

  void append(Cached* pool, const Places& places, bool is_wanted) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      Cached* key = pool + places.of(age(turn));
      const bool stores = is_wanted && !is_repeated() && age(turn) < kOwnRows;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        if (stores) key[NormRope::index(i)] = keys[turn][i];
    }
  }
};
