// MXFP4 as a slab. It is NVFP4's, but two steps share a scale, so one word holds a lane's scales.
#pragma once
#include "weight_only/layout.cuh"

namespace nvfp4 {
#include "weight_only/nvfp4/slab.cuh"
}

struct Slab {
  uint4 codes[kWarp];
  u32 scales[kWarp / 4];

  struct Share {
    u32 codes[4], scales;

    void decode(int step, u32 (&a)[4]) const {
      // NVFP4's steps 0 and 1 take their scales from the two places in its first word.
      const nvfp4::Slab::Share alike = {{codes[step], codes[step]}, {scales}};
      alike.decode(step / 2, a);
    }
  };

  Share share(int, int lane) const {
    const uint4 words = codes[lane];
    return {{words.x, words.y, words.z, words.w}, scales[lane / 4]};
  }
};
static_assert(sizeof(Slab) == MXFP4_SLAB_BYTES);
