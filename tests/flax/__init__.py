"""Without Flax or Orbax, each file in this folder is reported as skipped."""

from tests.support.required import import_or_skip

import_or_skip("flax.nnx")
import_or_skip("orbax.checkpoint")
