#include "weight_only/nvfp4/slab.cuh"
#include "weight_only/gemm.cuh"
