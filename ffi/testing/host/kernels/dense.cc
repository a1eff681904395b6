// The CUDA kernels, compiled for the host.
#include "cuda/kernels/dense.cu"  // NOLINT(bugprone-suspicious-include)
