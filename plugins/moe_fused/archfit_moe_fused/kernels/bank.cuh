// One matrix of every expert, in slabs of any format that weight_only/layout.cuh allows.
//
// A bank is Slab[experts][panels][slabs][8]. A panel is eight tiles, so that a block fetches its
// 128 rows with one copy. Two tiles are a strip, in which a lane's four rows are a quad of
// neighbours: row g + 8 * h of tile j is the strip's row 4 * g + 2 * j + h. So results can be
// stored straight from registers in whole 32-byte sectors. Gate and up rows alternate, and padding
// decodes to zeros.
#pragma once
#include SLAB_HEADER

constexpr int kStripTiles = 2, kPanelStrips = 4, kPanelTiles = kStripTiles * kPanelStrips;
constexpr int kStripQuads = 8, kPanelQuads = kPanelStrips * kStripQuads;

struct Bank {
  const Slab* weights;
  const float4* row_scales;  // [experts][panels * 32], if the format has them
  int panels, slabs;

  const Slab* panel(int expert, int nth) const {
    return weights + (i64(expert) * panels + nth) * (slabs * kPanelTiles);
  }

  // What a quad's sums are multiplied by.
  float4 scales(int expert, int quad) const {
    constexpr float kDecodeScale = DECODE_SCALE;  // the factor that decoding leaves out
    float4 own = {1, 1, 1, 1};
    if (ROW_SCALES) own = row_scales[i64(expert) * panels * kPanelQuads + quad];
    return {own.x * kDecodeScale, own.y * kDecodeScale, own.z * kDecodeScale, own.w * kDecodeScale};
  }
};

// Subnormals are flushed, since the steps that keep them would double the work.
inline float swiglu(float gate, float up) {
  float sigmoid = gate * -1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return gate * sigmoid * up;
}
