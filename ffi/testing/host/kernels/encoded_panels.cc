// The kernels' own source, compiled for the host.
#include "cuda/kernels/encoded_panels.cu"  // NOLINT(bugprone-suspicious-include)
