#include "weight_only/int4/slab.cuh"
#include "weight_only/gemm.cuh"
