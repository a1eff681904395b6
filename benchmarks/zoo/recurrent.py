"""Recurrent cells, and other loops."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.zoo.program import Program, data, dense, weight


def elman(weights: Any, xs: Any) -> Any:
    w, u, b = weights

    def cell(h: Any, x: Any) -> Any:
        h = jnp.tanh(x @ w + h @ u + b)
        return h, h

    return lax.scan(cell, jnp.zeros((xs.shape[1], len(u))), xs)[1]


def lstm(weights: Any, xs: Any) -> Any:
    w, u, b = weights

    def cell(state: Any, x: Any) -> Any:
        h, c = state
        i, f, g, o = jnp.split(x @ w + h @ u + b, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(cell, (jnp.zeros((xs.shape[1], len(u))),) * 2, xs)[1]


def gru(weights: Any, xs: Any) -> Any:
    def cell(h: Any, x: Any) -> Any:
        r, z = (jax.nn.sigmoid(x @ w + h @ u + b) for w, u, b in weights[:2])
        w, u, b = weights[2]
        h = (1 - z) * jnp.tanh(x @ w + r * (h @ u) + b) + z * h
        return h, h

    return lax.scan(cell, jnp.zeros((xs.shape[1], len(weights[0][1]))), xs)[1]


def neural_ode(layers: Any, y: Any) -> Any:
    (w1, b1), (w2, b2) = layers
    return lax.fori_loop(0, 50, lambda _, y: y + 0.02 * (jnp.tanh(y @ w1 + b1) @ w2 + b2), y)


def newton_schulz(x: Any) -> Any:
    x = x / jnp.linalg.norm(x)
    return lax.fori_loop(0, 5, lambda _, x: 1.5 * x - 0.5 * (x @ x.T) @ x, x)


def _cell(inputs: int, hidden: int, gates: int = 1) -> Any:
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
