// The grouped CUDA kernels, compiled for the host.
#include "cuda/kernels/grouped.cu"  // NOLINT(bugprone-suspicious-include)
