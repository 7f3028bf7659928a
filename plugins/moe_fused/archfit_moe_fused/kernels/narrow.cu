// The last step of packing MXFP4, which is first packed as NVFP4 with every scale twice.
#include "mxfp4.cuh"

// A warp for each slab.
extern "C" __global__ void narrow(Slab* slabs, const nvfp4::Slab* wide) {
  const int lane = threadIdx.x;
  const nvfp4::Slab& from = wide[blockIdx.x];
  Slab& to = slabs[blockIdx.x];
  to.codes[lane] = from.codes[lane];
  if (lane % 4) return;
  const uint2 words = from.scales[lane / 4];
  const nvfp4::Move first = nvfp4::scale_move(0), second = nvfp4::scale_move(1);
  to.scales[lane / 4] =
      first.insert(first.extract(words.x)) | second.insert(second.extract(words.y));
}
