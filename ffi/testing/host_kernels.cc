// The CUDA kernels, compiled for the host.
#include "cuda/kernels.cu"  // NOLINT(bugprone-suspicious-include)
