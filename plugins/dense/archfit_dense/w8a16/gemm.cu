#include "weight_only/fp8/slab.cuh"
#include "weight_only/gemm.cuh"
