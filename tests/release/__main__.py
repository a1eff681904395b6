"""Writes the current version's folder. Run it under the oldest supported JAX, with CUDA built."""

import json
import lzma
import pathlib
import pickle

import jax
import orbax.checkpoint as ocp
from flax import nnx

import jax_gemm as jg
from tests import release
from tests.release import model

folder = pathlib.Path(__file__).resolve().parent / f"v{jg.__version__}"
folder.mkdir()

lines = (
    f"{json.dumps(name)}: {json.dumps(parameters)}"
    for module in ("jax_gemm", "jax_gemm.nnx", "jax_gemm.linen")
    for name, parameters in release.interface(module).items()
)
(folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

# Otherwise the programs would hold the paths of their source files.
jax.config.update("jax_traceback_in_locations_limit", 0)
stored = {}
for name, (function, args, _) in {**release.programs(), "stock": (abs, (1.0,), None)}.items():
    export = jax.export.export(
        jax.jit(function), platforms=["cpu", "cuda"], disabled_checks=jg.disabled_checks()
    )
    with jax.default_matmul_precision("highest"):
        stored[name] = export(*args).serialize(), jax.device_get(args)
(folder / "programs.pickle.xz").write_bytes(lzma.compress(pickle.dumps(stored)))

with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder / "checkpoint", nnx.state(model.make()))
# It holds the folder's path.
(folder / "checkpoint/commit_success.txt").write_text("")
