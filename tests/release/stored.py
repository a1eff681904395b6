"""Opens the files in a release's folder."""

import lzma
import pickle

import jax

from tests.support import oracle
from tests.support.required import import_or_skip

# JAX promises to load an exported program for six months, and says this when it refuses one.
EXPIRED = "older than the 6-month backward-compatibility window"


def read(path):
    return pickle.loads(lzma.decompress(path.read_bytes()))


def restore(path, types):
    """Restores a checkpoint onto the default device. `types` is a pytree of shapes and dtypes."""
    here = jax.device_put(0).sharding
    types = jax.tree.map(lambda x: x.update(sharding=here), types)
    return import_or_skip("orbax.checkpoint").StandardCheckpointer().restore(path, types)


def check_programs(test, backend, path, definitions):
    """Runs each exported program of a file on its stored arguments."""
    stored = read(path)
    try:
        jax.export.deserialize(stored.pop("stock")[0]).call(1.0)
    except ValueError as error:
        if EXPIRED not in str(error):
            raise
        test.skipTest(f"JAX no longer loads its own programs of that age: {error}")
    test.use(backend)
    expected = {name: result for name, (*_, result) in definitions().items()}
    test.assertNotEmpty(stored)
    for name, (serialized, args) in stored.items():
        program = jax.export.deserialize(serialized)
        test.assertIn(f"@jax_gemm_{backend}", program.mlir_module(), name)
        oracle.assert_close(program.call(*args), expected[name])
