#include "weight_only/nvfp4/pack.cuh"
#include "weight_only/passes.cuh"
