#include "weight_only/int4/pack.cuh"
#include "weight_only/passes.cuh"
