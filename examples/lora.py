"""Fine-tunes SmolLM2 on a text file, with LoRA adapters over frozen int4 weights.

    pip install ".[examples]"
    python -m examples.lora FILE
    python -m examples.lora FILE --steps 200 --output adapters.npz

The model is stock Flax. for_inference packs its weights and leaves the adapters trainable, and
cross_entropy takes the place of the head and its loss. The last tenth of the text is held out.
"""

import argparse
import functools
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import NDArray

import jax_gemm as jg
from examples import llama
from examples.chat.loading import DEFAULT_MODEL
from examples.display import clear_progress, show_progress
from examples.language import model_file

ADAPTED = ("q_proj", "k_proj", "v_proj", "o_proj")
HELD_OUT_BATCHES, WARMUP_STEPS = 4, 5

Tokens = NDArray[np.int32]
# The loss of each token, from the last hidden states, the [words, width] table and the labels.
Head = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Loss = Callable[[llama.Llama, Any], jax.Array]


def stock_head(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ table.T), labels[..., None], -1)[..., 0]


def our_head(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    return jg.cross_entropy(x, table, labels, transpose_b=True)


def mean_loss(head: Head, model: llama.Llama, batch: jax.Array) -> jax.Array:
    """In nats per token. Each row of the batch is a piece of the text."""
    cache = model.empty_cache(batch.shape[1] - 1)
    x = jax.vmap(lambda tokens: model.hidden(cache, tokens, 0)[0])(batch[:, :-1])
    is_tied = not hasattr(model, "lm_head")
    table = model.embed_tokens.embedding[...] if is_tied else model.lm_head.kernel[...].T
    return head(model.norm(x), table, batch[:, 1:]).mean()


def with_adapters(model: llama.Llama, is_tied: bool, rank: int) -> llama.Llama:
    """A model that scans over its layers, and at first computes what the given one does."""
    assert not isinstance(model.layers, llama.Block)
    rngs = nnx.Rngs(0)
    for block in model.layers:
        for name in ADAPTED:
            base = getattr(block.self_attn, name)
            adapter = nnx.LoRA(
                base.in_features, rank, base.out_features, base_module=base, rngs=rngs
            )
            setattr(block.self_attn, name, adapter)
    if is_tied:
        del model.lm_head
    return llama.stacked(model)


def int4(path: tuple[str | int, ...]) -> Any:
    """The embeddings and the head keep 8 bits, as they do in llama.cpp's Q4_0."""
    return "int8_blocks" if path[0] in ("embed_tokens", "lm_head") else "int4"


class State(NamedTuple):
    """The adapters, and Adam's running means of their gradients and of those squared."""

    adapters: Any
    mean: Any
    square: Any


class Training:
    def __init__(self, loss: Loss, model: llama.Llama, rate: float, example: Tokens) -> None:
        graph, adapters, *self._frozen = nnx.split(model, nnx.LoRAParam, ...)
        zeros = jax.tree.map(jnp.zeros_like, adapters)
        self.state, self.steps = State(adapters, zeros, zeros), 0

        def of_adapters(adapters: Any, frozen: Any, batch: jax.Array) -> jax.Array:
            return loss(nnx.merge(graph, adapters, *frozen), batch)

        def adam(state: State, frozen: Any, batch: jax.Array, step: int) -> tuple[State, jax.Array]:
            value, grads = jax.value_and_grad(of_adapters)(state.adapters, frozen, batch)
            mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mean, grads)
            square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state.square, grads)
            size = (
                rate
                * jnp.minimum(step / WARMUP_STEPS, 1)
                * jnp.sqrt(1 - 0.99**step)
                / (1 - 0.9**step)
            )
            moves = jax.tree.map(lambda m, s: size * m / (jnp.sqrt(s) + 1e-8), mean, square)
            return State(jax.tree.map(jnp.subtract, state.adapters, moves), mean, square), value

        self._loss = jax.jit(of_adapters)
        self._step = jax.jit(adam).lower(self.state, self._frozen, example, 1).compile()
        self.seconds: list[float] = []

    def step(self, batch: Tokens) -> float:
        start, self.steps = time.perf_counter(), self.steps + 1
        self.state, loss = jax.block_until_ready(
            self._step(self.state, self._frozen, batch, self.steps)
        )
        self.seconds.append(time.perf_counter() - start)
        return float(loss)

    def loss(self, batches: Tokens) -> float:
        return statistics.mean(
            float(self._loss(self.state.adapters, self._frozen, x)) for x in batches
        )

    def summary(self) -> str:
        """XLA allocates all of a step's memory at once, so this is its peak."""
        memory = self._step.memory_analysis()
        assert memory is not None
        held = (memory.argument_size_in_bytes + memory.output_size_in_bytes) / 2**20
        passing = memory.temp_size_in_bytes / 2**20
        return f"{min(self.seconds):8.2f}{held:10.0f}{passing:13.0f}{held + passing:7.0f}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=pathlib.Path, help="a text in UTF-8")
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder")
    add("--steps", type=int, default=40, help="%(default)s")
    add("--batch", type=int, default=4, help="pieces of text in a step: %(default)s")
    add("--length", type=int, default=128, help="tokens in each: %(default)s")
    add("--rank", type=int, default=8, help="of the adapters: %(default)s")
    add("--rate", type=float, default=1e-3, help="Adam's learning rate: %(default)s")
    add("--output", type=pathlib.Path, help="saves the adapters in NumPy's .npz format")
    return parser


def _load(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tuple[llama.Llama, Tokens]:
    try:
        text = args.file.read_text("utf-8", errors="replace")
    except OSError as error:
        parser.exit(1, f"Cannot read {args.file}: {error.strerror}\n")
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(model_file(args.model, "tokenizer.json")).compile()
        tokens = np.array(tokenizer.encode(text).ids, np.int32)
        if len(tokens) < (needed := 10 * (args.length + 1)):
            remedy = f"Name a file with at least {needed}, or lower --length."
            parser.exit(1, f"The text has {len(tokens)} tokens. {remedy}\n")
        model, config = llama.load(args.model)
    except ImportError as error:
        parser.exit(1, f'{error}. Run: pip install ".[examples]"\n')
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot load {args.model}: {error}\n")
    return with_adapters(model, config.get("tie_word_embeddings", False), args.rank), tokens


def _batches(tokens: Tokens, count: int, args: argparse.Namespace) -> Tokens:
    pieces = np.lib.stride_tricks.sliding_window_view(tokens, args.length + 1)
    return pieces[np.random.default_rng(0).integers(len(pieces), size=(count, args.batch))]


def _save(adapters: Any, path: pathlib.Path) -> None:
    arrays = {".".join(map(str, name)): x[...] for name, x in nnx.to_flat_state(adapters)}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if min(args.steps, args.batch, args.rank, args.length) < 1 or not args.rate > 0:
        parser.error("--steps, --batch, --length, --rank and --rate must be positive")
    if args.length > llama.SPAN and args.length % llama.SPAN:
        parser.error(f"beyond {llama.SPAN}, --length must be a multiple of that")
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        parser.error(f"--output must name a file in a folder that exists, not {args.output}")
    model, tokens = _load(parser, args)
    end = len(tokens) - len(tokens) // 10
    batches = _batches(tokens[:end], args.steps, args)
    held_out = _batches(tokens[end:], HELD_OUT_BATCHES, args)
    print(f"{len(tokens):,} tokens. Packing and compiling take a while.\n", flush=True)

    loss = functools.partial(mean_loss, our_head)
    ours = Training(
        *jg.for_inference(loss, model, batches[0], quantize=int4), args.rate, batches[0]
    )
    print("step  held-out loss, nats per token")
    losses = [ours.loss(held_out)]
    print(f"{0:4}{losses[0]:10.4f}", flush=True)
    for step, batch in enumerate(batches, 1):
        show_progress(step, args.steps, ours.step(batch))
        if step == args.steps or step % max(args.steps // 4, 1) == 0:
            losses.append(ours.loss(held_out))
            clear_progress()
            print(f"{step:4}{losses[-1]:10.4f}", flush=True)
    if args.output:
        _save(ours.state.adapters, args.output)

    stock = Training(functools.partial(mean_loss, stock_head), model, args.rate, batches[0])
    for batch in batches[:2]:
        stock.step(batch)
    print(f"\n{'A step':22}{'seconds':>8}{'weights':>10}{'temporaries':>13}{'peak':>7}, MiB")
    print(f"{'jax_gemm, int4':22}{ours.summary()}\n{'stock JAX, bfloat16':22}{stock.summary()}")
    if not losses[-1] < losses[0]:
        print("\nThe held-out loss did not fall. Try a lower --rate, or a longer text.")
    return int(not losses[-1] < losses[0])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
