// The kernels' own source, compiled for the host.
#include "cuda/encoded_kernels.cu"  // NOLINT(bugprone-suspicious-include)
