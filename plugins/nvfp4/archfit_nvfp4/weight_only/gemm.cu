#include "chunk.cuh"
#include "weight_only/gemm.cuh"
