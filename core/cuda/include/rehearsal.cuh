// In a rehearsal this comes before every source, so that the kernel takes the rehearsed card's
// paths although it is compiled for the stand-in. NVRTC ignores a -D for this macro.
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ REHEARSED_ARCH
