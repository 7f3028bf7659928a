// Core's kernel `pack` for a quantized format.
#include PACK_HEADER
