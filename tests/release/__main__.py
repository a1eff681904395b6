"""Writes the current version's folder. Run it under the oldest supported JAX, with CUDA built.

It writes only what the folder lacks. To add a new kind of fixture for a past release, run its
writer with that release's jax_gemm.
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
from tests.release.since_0_2 import any_model, programs, weights
from tests.release.since_0_2 import layers as more_layers


def write_interface(path):
    lines = (
        f"{json.dumps(name)}: {json.dumps(parameters)}"
        for module in release.MODULES
        for name, parameters in release.interface(module).items()
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_programs(path, programs):
    # Otherwise the programs would hold the paths of their source files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    stored = {}
    for name, (function, args, _) in {**programs, "stock": (abs, (1.0,), None)}.items():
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


def write_pytree(path, pytree):
    stored = {"pytree": pytree, "structure": jax.tree.structure(pytree)}
    path.write_bytes(lzma.compress(pickle.dumps(stored)))


def write_more_layers(path):
    model = more_layers.make()
    stored = {"model": pickle.dumps(model), "state": pickle.dumps(nnx.state(model))}
    path.write_bytes(lzma.compress(pickle.dumps(stored)))


def write_checkpoint(path, value):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, nnx.state(value) if isinstance(value, nnx.Module) else value)
    # It holds the folder's path.
    (path / "commit_success.txt").write_text("")


WRITERS = {
    "interface.json": write_interface,
    "programs.pickle.xz": lambda path: write_programs(path, release.programs()),
    "objects.pickle.xz": write_objects,
    "names.pickle.xz": write_names,
    "structures.pickle.xz": write_structures,
    "checkpoint": lambda path: write_checkpoint(path, model.make()),
    "tied_checkpoint": lambda path: write_checkpoint(path, layers.in_every_mode(layers.tied)),
    "weights.pickle.xz": lambda path: write_pytree(path, weights.stored()),
    "weights_checkpoint": lambda path: write_checkpoint(path, weights.in_a_checkpoint()),
    "any_model.pickle.xz": lambda path: write_pytree(path, any_model.stored()),
    "any_model_checkpoint": lambda path: write_checkpoint(path, any_model.stored()),
    "more_layers.pickle.xz": write_more_layers,
    "more_layers_checkpoint": lambda path: write_checkpoint(path, more_layers.make()),
    "more_programs.pickle.xz": lambda path: write_programs(path, programs.programs()),
}

folder = pathlib.Path(__file__).resolve().parent / f"v{jg.__version__}"
missing = [name for name in WRITERS if not (folder / name).exists()]
if not missing:
    raise SystemExit(f"{folder.name} is complete, and is never rewritten. Raise the version first.")
folder.mkdir(exist_ok=True)
for name in missing:
    WRITERS[name](folder / name)
