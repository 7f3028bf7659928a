// How the two operands are stored. Each lies in memory as the tensor cores want it in shared
// memory, so that plain copies fetch it.
//
// A step is 128 inputs, and a line is one row's part of a step: eight pieces of 16 values, with
// piece p at place p ^ n % 8 if it is the n-th line. Padding is zeros.
//
//   weights        Strip[panels][steps][4]
//   row scales     float[panels][128]
//   block scales   float16[panels][steps][128], if by block: as multiples of their row's scale
//   x              Line[blocks of tokens][steps][tokens]
//   its scales     float[blocks of tokens][steps][tokens], however few of them differ
//
// For SwiGLU, gate and up rows alternate.
#pragma once
#include "ptx.cuh"

using Value = VALUE;  // of the activations before and after: Bfloat16 or Float16

constexpr int kStepInputs = 128, kLinePieces = 8;
constexpr int kPanelStrips = 4, kStripQuads = 8;

using Line = uint4[kLinePieces];

// A warp's 32 rows, with row 4 * g + i at lines[i][g]. Its first product takes i = 0 and 2, and its
// second 1 and 3. A lane thus ends up with a quad of neighbouring outputs, which it stores at once.
struct Strip {
  Line lines[4][kStripQuads];
};
