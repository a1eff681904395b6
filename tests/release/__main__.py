"""Writes the current version's folder. Run it under the oldest supported JAX, with CUDA built.

It writes only what the folder lacks, so a new kind of fixture can be added for a past release by
running it with that release's jax_gemm.
"""

import json
import lzma
import pathlib
import pickle

import jax
import orbax.checkpoint as ocp
from flax import nnx

import jax_gemm as jg
from tests import release
from tests.release import layers, model


def write_interface(path):
    lines = (
        f"{json.dumps(name)}: {json.dumps(parameters)}"
        for module in release.MODULES
        for name, parameters in release.interface(module).items()
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_programs(path):
    # Otherwise the programs would hold the paths of their source files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    stored = {}
    for name, (function, args, _) in {**release.programs(), "stock": (abs, (1.0,), None)}.items():
        export = jax.export.export(
            jax.jit(function), platforms=["cpu", "cuda"], disabled_checks=jg.disabled_checks()
        )
        with jax.default_matmul_precision("highest"):
            stored[name] = export(*args).serialize(), jax.device_get(args)
    path.write_bytes(lzma.compress(pickle.dumps(stored)))


def write_objects(path):
    """Each is a pickle of its own, so that the options can be loaded without Flax."""
    models = {
        "stock": layers.stock(),
        "ours": layers.in_every_mode(layers.ours),
        "tied": layers.in_every_mode(layers.tied),
    }
    states = {f"{name}_state": nnx.state(value) for name, value in models.items()}
    stored = {name: pickle.dumps(x) for name, x in (release.options() | models | states).items()}
    path.write_bytes(lzma.compress(pickle.dumps(stored)))


def write_names(path):
    """A model may hold one of our functions, as Flax's `dot_general` hook does."""
    values = release.members() | {"explanation": release.explanation()}
    stored = {name: pickle.dumps(value) for name, value in values.items()}
    path.write_bytes(lzma.compress(pickle.dumps(stored)))


def write_structures(path):
    stored = {name: jax.tree.structure(args) for name, (_, args, _) in release.programs().items()}
    path.write_bytes(lzma.compress(pickle.dumps(stored)))


def write_checkpoint(path, module):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, nnx.state(module))
    # It holds the folder's path.
    (path / "commit_success.txt").write_text("")


WRITERS = {
    "interface.json": write_interface,
    "programs.pickle.xz": write_programs,
    "objects.pickle.xz": write_objects,
    "names.pickle.xz": write_names,
    "structures.pickle.xz": write_structures,
    "checkpoint": lambda path: write_checkpoint(path, model.make()),
    "tied_checkpoint": lambda path: write_checkpoint(path, layers.in_every_mode(layers.tied)),
}

folder = pathlib.Path(__file__).resolve().parent / f"v{jg.__version__}"
missing = [name for name in WRITERS if not (folder / name).exists()]
if not missing:
    raise SystemExit(f"{folder.name} is complete, and is never rewritten. Raise the version first.")
folder.mkdir(exist_ok=True)
for name in missing:
    WRITERS[name](folder / name)
