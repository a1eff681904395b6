"""Forward and reverse differentiation in NumPy float64, as an oracle for whole programs."""

import itertools

import numpy as np

from tests.support import oracle

_order = itertools.count()


class Node:
    """Each edge is an input, the map of its tangent to ours, and that map's transpose."""

    def __init__(self, value, *edges, tangent=None):
        self.value, self.edges, self.number = oracle.wide(value), edges, next(_order)
        self.shape = self.value.shape
        self.tangent = np.zeros(self.shape) if tangent is None else oracle.wide(tangent)
        for source, push, _ in edges:
            self.tangent = self.tangent + push(source.tangent)

    def scaled(self, factor):
        """The edge of an elementwise function with this slope, which may broadcast."""

        def pull(ct):
            ct = (ct * factor).sum(tuple(range(ct.ndim - len(self.shape))))
            return ct.sum(tuple(i for i, n in enumerate(self.shape) if n == 1), keepdims=True)

        return self, lambda tangent: tangent * factor, pull

    def __add__(self, other):
        return Node(self.value + other.value, self.scaled(1), other.scaled(1))

    def __sub__(self, other):
        return self + other * -1

    def __mul__(self, other):
        other = other if isinstance(other, Node) else Node(other)
        return Node(self.value * other.value, self.scaled(other.value), other.scaled(self.value))

    def __matmul__(self, other):
        a, b = self.value, other.value
        left = (self, lambda da: da @ b, lambda ct: ct @ b.T)
        return Node(a @ b, left, (other, lambda db: a @ db, lambda ct: a.T @ ct))

    @property
    def T(self):
        return Node(self.value.T, (self, np.transpose, np.transpose))

    def __getitem__(self, index):
        def pull(ct):
            whole = np.zeros(self.shape)
            whole[index] = ct
            return whole

        return Node(self.value[index], (self, lambda tangent: tangent[index], pull))


def concatenate(a, b):
    rows, zeros = a.shape[0], [np.zeros(x.shape) for x in (a, b)]
    return Node(
        np.concatenate([a.value, b.value]),
        (a, lambda da: np.concatenate([da, zeros[1]]), lambda ct: ct[:rows]),
        (b, lambda db: np.concatenate([zeros[0], db]), lambda ct: ct[rows:]),
    )


def softmax(z):
    p = np.exp(z.value - z.value.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)

    def symmetric(d):
        return p * (d - (p * d).sum(-1, keepdims=True))

    return Node(p, (z, symmetric, symmetric))


def gradients(result, ct, inputs):
    found, pending = {result: oracle.wide(ct)}, {result}
    while pending:
        node = max(pending, key=lambda node: node.number)
        pending.remove(node)
        for source, _, pull in node.edges:
            found[source] = found.get(source, 0) + pull(found[node])
            pending.add(source)
    return [found.get(node, np.zeros(node.shape)) for node in inputs]
