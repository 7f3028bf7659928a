#include "slab.cuh"
#include "weight_only/gemm.cuh"
