"""`python -m jax_gemm`."""

import sys

from jax_gemm._src.cli.main import main

sys.exit(main())
