"""Distance, similarity and kernel matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.zoo.program import Program, data


def squared_distances(x: Array, y: Array) -> Array:
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def rbf(x: Array, y: Array) -> Array:
    return jnp.exp(-squared_distances(x, y) / x.shape[1])


def kernel_regression(x: Array, y: Array, targets: Array) -> Array:
    return rbf(x, y) @ targets


def mean_discrepancy(x: Array, y: Array) -> Array:
    return rbf(x, x).mean() + rbf(y, y).mean() - rbf(x, y).mean()


def nearest_centre(centres: Array, x: Array) -> Array:
    return squared_distances(x, centres).min(1)


def contrastive(x: Array, y: Array) -> Array:
    x, y = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in (x, y))
    logits = 10 * x @ y.T
    return jnp.diag(jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1))


def late_interaction(queries: Array, documents: Array) -> Array:
    return jnp.einsum("qid,pjd->qpij", queries, documents).max(-1).sum(-1)


def covariance(x: Array) -> Array:
    x = x - x.mean(0)
    return x.T @ x / len(x)


def factorisation(factors: list[Array], ratings: Array) -> Array:
    users, items = factors
    return jnp.square(users @ items.T - ratings).mean()


PROGRAMS = (
    Program("distance matrix", squared_distances, (data(2048, 64), data(2048, 64))),
    Program("RBF kernel", rbf, (data(2048, 32), data(2048, 32))),
    Program("kernel regression", kernel_regression, (*[data(2048, 32)] * 2, data(2048, 16))),
    Program("mean discrepancy", mean_discrepancy, (data(1024, 64), data(1024, 64))),
    Program("nearest centre", nearest_centre, (data(256, 64), data(16384, 64))),
    Program("contrastive loss", contrastive, (data(1024, 256), data(1024, 256))),
    Program("late interaction", late_interaction, (data(8, 32, 128), data(64, 128, 128))),
    Program("covariance", covariance, (data(4096, 256),)),
    Program("factorisation", factorisation, ([data(2048, 32)] * 2, data(2048, 2048))),
)
