// The kernels' own source, compiled for the host.
#include "cuda/kernels/encoded.cu"  // NOLINT(bugprone-suspicious-include)
