#include "weight_only/fp8/pack.cuh"
#include "weight_only/passes.cuh"
