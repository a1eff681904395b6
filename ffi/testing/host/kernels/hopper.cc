// The kernel for sm_90a, compiled for the host.
#include "cuda/hopper/kernel.cu"  // NOLINT(bugprone-suspicious-include)
