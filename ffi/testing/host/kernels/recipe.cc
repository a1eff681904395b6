// The kernels for recipes, compiled for the host.
#include "cuda/kernels/recipe.cu"  // NOLINT(bugprone-suspicious-include)
