"""Recurrent cells, and other loops."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.zoo.program import Layer, Normal, Program, data, dense, weight

# The weights of the input, those of the state, and the bias.
Cell = tuple[Array, Array, Array]
# An LSTM's output and its memory.
State = tuple[Array, Array]


def elman(weights: Cell, xs: Array) -> Array:
    w, u, b = weights

    def cell(h: Array, x: Array) -> tuple[Array, Array]:
        h = jnp.tanh(x @ w + h @ u + b)
        return h, h

    return lax.scan(cell, jnp.zeros((xs.shape[1], len(u))), xs)[1]


def lstm(weights: Cell, xs: Array) -> Array:
    w, u, b = weights

    def cell(state: State, x: Array) -> tuple[State, Array]:
        h, c = state
        i, f, g, o = jnp.split(x @ w + h @ u + b, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(cell, (jnp.zeros((xs.shape[1], len(u))),) * 2, xs)[1]


def gru(weights: list[Cell], xs: Array) -> Array:
    def cell(h: Array, x: Array) -> tuple[Array, Array]:
        r, z = (jax.nn.sigmoid(x @ w + h @ u + b) for w, u, b in weights[:2])
        w, u, b = weights[2]
        h = (1 - z) * jnp.tanh(x @ w + r * (h @ u) + b) + z * h
        return h, h

    return lax.scan(cell, jnp.zeros((xs.shape[1], len(weights[0][1]))), xs)[1]


def neural_ode(layers: list[Layer], y: Array) -> Array:
    (w1, b1), (w2, b2) = layers
    end: Array = lax.fori_loop(0, 50, lambda _, y: y + 0.02 * (jnp.tanh(y @ w1 + b1) @ w2 + b2), y)
    return end


def newton_schulz(x: Array) -> Array:
    x = x / jnp.linalg.norm(x)
    result: Array = lax.fori_loop(0, 5, lambda _, x: 1.5 * x - 0.5 * (x @ x.T) @ x, x)
    return result


def _cell(inputs: int, hidden: int, gates: int = 1) -> tuple[Normal, Normal, Normal]:
    return weight(inputs, gates * hidden), weight(hidden, gates * hidden), weight(gates * hidden)


PROGRAMS = (
    Program("Elman cell", elman, (_cell(128, 128), data(100, 64, 128))),
    Program("wide Elman cell", elman, (_cell(512, 512), data(50, 16, 512))),
    Program("narrow LSTM", lstm, (_cell(64, 64, 4), data(100, 64, 64))),
    Program("LSTM", lstm, (_cell(256, 256, 4), data(50, 32, 256))),
    Program("LSTM on one row", lstm, (_cell(256, 256, 4), data(100, 1, 256))),
    Program("GRU", gru, ([_cell(128, 256)] * 3, data(50, 32, 128))),
    Program("neural ODE", neural_ode, (dense(32, 128, 32), data(256, 32))),
    Program("Newton-Schulz", newton_schulz, (data(256, 512),)),
)
