// Core's kernel `pack` for a 4-bit format.
#include PACK_HEADER
