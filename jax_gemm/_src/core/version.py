"""Our version, and the oldest JAX that we run on. It is imported before all else."""

import jax

VERSION = "0.2.0"
OLDEST_JAX = (0, 10, 2)

# pip only warns when a later installation downgrades JAX.
if jax.__version_info__ < OLDEST_JAX:
    raise ImportError(
        f"jax_gemm {VERSION} needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, but this is "
        f"{jax.__version__}. Run `pip install --upgrade jax`."
    )
