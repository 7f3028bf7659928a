// One warp's online softmax over tiles of 32 keys.
//
// Each quad pair has a quarter of the head, both of the queries and of their weighted sums. So no
// register repeats another, and what is read of a tile serves all of the warp's bands. For the
// softmax between the two products, each quad pair has eight of the tile's keys instead.
#pragma once
#include "approximate.cuh"
#include "quad_pairs.cuh"
#include "tile.cuh"

constexpr int kQuadPairs = 4;

// Combines the values of the eight lanes that share a row of the sums.
template <class Combine>
inline float over_row(float value, Combine combine) {
#pragma unroll
  for (int distance = 2; distance <= 8; distance *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// The value of the same lane in the quad pair `quad_pair() ^ turn`.
template <class T>
inline T from_quad_pair(T value, int turn) { return __shfl_xor_sync(kAllLanes, value, 4 * turn); }

// The first of the eight keys that this quad pair multiplies in a turn. In turn 0 they are its own.
inline int keys_of_turn(int turn) { return 8 * (quad_pair() ^ turn); }

// Rounds 8 x 8 sums to float16, and gives this lane the row `place_in_pair()`, as A operands want.
inline uint4 as_row(const QuadPairSums& sums) {
  const bool is_second = this_lane() & 2;
  const auto four_from = [&](int i) {
    const u32 upper = Float16::pack(sums.values[i], sums.values[i + 1]);
    const u32 lower = Float16::pack(sums.values[i + 2], sums.values[i + 3]);
    const u32 other = __shfl_xor_sync(kAllLanes, is_second ? upper : lower, 2);
    return is_second ? uint2{other, lower} : uint2{upper, other};
  };
  const uint2 left = four_from(0), right = four_from(4);
  return {left.x, left.y, right.x, right.y};
}

// Eight rows. A lane has the state of two of them: `QuadPairSums::row(2 * side)` for each side.
struct Band {
  uint4 query[kSteps];  // of the row `place_in_pair()`, this quad pair's piece of each step
  QuadPairSums sums[kSteps];
  // The maximum is in base 2. It starts finite, because the difference of two infinities is NaN.
  float row_max[2] = {-1e30f, -1e30f};
  float lane_sum[2] = {};  // of the weights of this lane's keys

  static int side_of(int i) { return i / 2 % 2; }

  // Where `sums[step].values[i]` belongs in the head.
  static int column(int step, int i) {
    const int nth = QuadPairSums::column(i);
    return 32 * step + nth / 4 * 16 + 4 * quad_pair() + nth % 4;
  }

  float row_sum(int side) const {
    return over_row(lane_sum[side], [](float a, float b) { return a + b; });
  }

  // Turns scores into unnormalized weights, and rescales the state to the new maximum.
  void weigh(float (&scores)[8]) {
    float rescale[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float* own = scores + 2 * side;
      const float most = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5]));
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      const float new_max = fmaxf(row_max[side], over_row(most, larger));
      rescale[side] = two_to(row_max[side] - new_max);
      row_max[side] = new_max, lane_sum[side] *= rescale[side];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[i] = two_to(scores[i] - row_max[side_of(i)]);
      lane_sum[side_of(i)] += scores[i];
#pragma unroll
      for (QuadPairSums& step : sums) step.values[i] *= rescale[side_of(i)];
    }
  }
};

struct Softmax {
  Band bands[kBands];
  uint4 weights[kBands];  // of the row `place_in_pair()`, for this quad pair's keys

  // Computes the weights of the tile that begins at `first_key`. `scale` includes log2(e).
  void score(const Tile& keys, int first_key, const Rows& rows, float scale) {
    QuadPairSums scores[kBands];
    multiply(scores, keys);
#pragma unroll
    for (QuadPairSums& band : scores)
#pragma unroll
      for (float& score : band.values) score *= scale;
    if (!rows.see_all(first_key)) mask(scores, first_key, rows);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      bands[band].weigh(scores[band].values);
      weights[band] = as_row(scores[band]);
    }
  }

  // Adds the values of the tile that was scored last. Each quad pair needs the weights of all.
  void add(const Tile& values) {
#pragma unroll
    for (int turn = 0; turn < kQuadPairs; ++turn) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint2 four[kBands];
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          const uint4 own = weights[band];
          uint2& p = four[band] = half ? uint2{own.z, own.w} : uint2{own.x, own.y};
          if (turn) p = {from_quad_pair(p.x, turn), from_quad_pair(p.y, turn)};
        }
        const uint4* token = values[keys_of_turn(turn) + 4 * half + this_lane() % 4];
        const uint2* runs = reinterpret_cast<const uint2*>(token) + this_lane() / 4;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint2 run = runs[8 * step];
#pragma unroll
          for (int band = 0; band < kBands; ++band)
            bands[band].sums[step].add_product<Run::kAlongK, Run::kAcrossK>(four[band], run);
        }
      }
    }
  }

 private:
  // The scores of eight keys pass through all the quad pairs, and each adds its quarter of the dot
  // products. They end in the quad pair whose keys they are.
  void multiply(QuadPairSums (&scores)[kBands], const Tile& keys) const {
#pragma unroll
    for (int turn = kQuadPairs - 1; turn >= 0; --turn) {
      const uint4* pieces = keys[keys_of_turn(turn) + place_in_pair()] + quad_pair();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 k = pieces[4 * step];
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          const uint4 q = bands[band].query[step];
          scores[band].add_product({q.x, q.y}, {k.x, k.y});
          scores[band].add_product({q.z, q.w}, {k.z, k.w});
        }
      }
      if (turn == 0) break;
#pragma unroll
      for (QuadPairSums& band : scores)
#pragma unroll
        for (float& score : band.values) score = from_quad_pair(score, turn ^ (turn - 1));
    }
  }

  // A hidden score is replaced, since adding to it would not hide a NaN.
  static void mask(QuadPairSums (&scores)[kBands], int first_key, const Rows& rows) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int position = rows.position(rows.first + 8 * band + QuadPairSums::row(i));
        const int age = position - (first_key + keys_of_turn(0) + QuadPairSums::column(i));
        if (age < 0 || (kWindow && age >= kWindow)) scores[band].values[i] = -3e38f;
      }
    }
  }
};
