// The grouped CUDA kernels, compiled for the host.
#include "cuda/grouped_kernels.cu"  // NOLINT(bugprone-suspicious-include)
