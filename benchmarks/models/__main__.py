"""Times steps of whole models on a GPU beside XLA, and compares their memory.

The first step of each of our programs is checked against XLA's. Then they take turns with it.
A call that XLA has captured in a command buffer is replayed without our handler's execute stage,
so the count of those executions shows how many were captured.
"""

import argparse
import concurrent.futures
import os
import re
import sys

import jax
import jax.numpy as jnp

from benchmarks import gpu
from benchmarks.models import decoding, training
from benchmarks.models.step import Contest, Step
from benchmarks.worker import take_turn
from benchmarks.zoo.program import PyTree
from scripts.evidence import journal, record

MODELS = {
    "transformer": training.transformer,
    "decode": decoding.decode,
    "MLP": training.mlp,
    "MoE": training.experts,
}

ROUNDS, TURN_SECONDS, WARM_UPS = (1, 1e-9, 0) if gpu.IS_REHEARSAL else (4, 0.1, 3)

# The error's norm over the array's, for each array. Both sides round to bfloat16 in every layer.
TOLERANCE = 6e-2

COMMAND_BUFFERS = "off" if os.environ.get("JAX_GEMM_COMMAND_BUFFERS") == "0" else "on"


class Runner:
    """Takes one step after another. It compiles in the background, which takes the most time."""

    def __init__(self, step: Step, pool: concurrent.futures.Executor) -> None:
        lowered = jax.jit(step.fn, donate_argnums=0).lower(step.state, *step.constants)
        self._compiled, self._step = pool.submit(lowered.compile), step
        self._state: PyTree = None
        self._steps = self._executions = 0
        self.seconds = float("inf")

    def first_step(self) -> PyTree:
        """The new state and the result. The next step overwrites that state."""
        state = jax.tree.map(jnp.copy, self._step.state)
        self._state, result = self._compiled.result()(state, *self._step.constants)
        return self._state, result

    def next_step(self) -> list[jax.Array]:
        self._steps += 1
        self._state, result = self._compiled.result()(self._state, *self._step.constants)
        return jax.tree.leaves((result, self._state))[:1]

    def warm_up(self) -> None:
        """XLA records its command buffers in the first steps."""
        for _ in range(WARM_UPS):
            jax.block_until_ready(self.next_step())
        self._steps = 0

    def take_turn(self) -> None:
        before = gpu.start().executions()
        self.seconds = min(self.seconds, *take_turn(self.next_step, TURN_SECONDS, gpu.QUEUED))
        self._executions += gpu.start().executions() - before

    @property
    def calls(self) -> int:
        text = self._compiled.result().as_text() or ""
        return text.count('custom_call_target="jax_gemm_cuda"')

    @property
    def replayed_calls(self) -> int:
        """In the average step that was timed."""
        return self.calls - round(self._executions / self._steps)

    @property
    def mebibytes(self) -> float:
        """The arguments, the results and XLA's temporaries, which include our workspaces."""
        memory = self._compiled.result().memory_analysis()
        assert memory is not None
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return float(kept - memory.alias_size_in_bytes + memory.temp_size_in_bytes) / 2**20


@jax.jit
def _relative_error(found: jax.Array, wanted: jax.Array) -> jax.Array:
    found, wanted = found.astype(jnp.float32), wanted.astype(jnp.float32)
    return jnp.sqrt(jnp.square(found - wanted).sum() / jnp.square(wanted).sum())


def _problem(runner: Runner, wanted: PyTree) -> str:
    """Why a program of ours is not worth timing, or else nothing."""
    if runner.calls == 0:
        return "it has no call of ours"
    errors = jax.tree.leaves(jax.tree.map(_relative_error, runner.first_step(), wanted))
    wrong = [float(error) for error in errors if not float(error) <= TOLERANCE]
    return f"{len(wrong)} arrays differ from XLA's, by up to {max(wrong):.3f}" if wrong else ""


def _report(name: str, ours: Runner, stock: Runner) -> None:
    model = record.Model(
        milliseconds=float(f"{ours.seconds * 1e3:.4g}"),
        xla_milliseconds=float(f"{stock.seconds * 1e3:.4g}"),
        mebibytes=round(ours.mebibytes, 2),
        xla_mebibytes=round(stock.mebibytes, 2),
        calls=ours.calls,
        replayed_calls=ours.replayed_calls,
    )
    journal.add("model", name=name, command_buffers=COMMAND_BUFFERS, model=model)
    print(
        f"| {name} | {model['milliseconds']} | {model['xla_milliseconds']} "
        f"| {stock.seconds / ours.seconds:.2f} | {model['replayed_calls']} of {model['calls']} "
        f"| {model['mebibytes']:.0f} | {model['xla_mebibytes']:.0f} |",
        flush=True,
    )


def _race(stock: Runner, ours: dict[str, Runner]) -> bool:
    wanted, right = stock.first_step(), {}
    for name, runner in ours.items():
        if problem := _problem(runner, wanted):
            print(f"| {name} | FAILED: {problem} |", flush=True)
            journal.add("model", name=name, command_buffers=COMMAND_BUFFERS, problem=problem)
        else:
            right[name] = runner
    runners = [stock, *right.values()]
    for runner in runners:
        runner.warm_up()
    for runner in runners * ROUNDS:
        runner.take_turn()
    for name, runner in right.items():
        _report(name, runner, stock)
    return len(right) == len(ours)


def measure(contests: list[Contest]) -> bool:
    """Prints and records each of our steps, and returns whether all were right."""
    # All are compiled before any is timed, since XLA's autotuner uses the GPU.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        races = [
            (Runner(stock, pool), {name: Runner(step, pool) for name, step in ours.items()})
            for stock, ours in contests
        ]
    are_right = [_race(*race) for race in races]
    return all(are_right)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.models", description=__doc__.splitlines()[0]
    )
    parser.add_argument("names", nargs="?", default="", help="a regular expression for models")
    names = parser.parse_args().names
    chosen = [name for name in MODELS if re.search(names, name)]
    if not chosen:
        parser.error(f"no model matches. They are {', '.join(MODELS)}.")
    gpu.start()
    print(f"Command buffers are {COMMAND_BUFFERS} for our calls.\n")
    print("| Step | ms | XLA, ms | vs XLA | Calls replayed | MiB | XLA, MiB |\n|---|" + "--:|" * 6)
    is_right = True
    for name in chosen:
        try:
            is_right &= measure(MODELS[name]())
        except jax.errors.JaxRuntimeError as error:  # Too little memory spares the other models.
            print(f"| {name} | FAILED: {str(error).splitlines()[0]} |", flush=True)
            is_right = False
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
