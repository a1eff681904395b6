"""A long life must not grow the process."""

import gc
import itertools
import pathlib
import resource

import jax
import numpy as np
from absl.testing import parameterized

from tests.backends.memory_test import HUGE
from tests.support import backends

MAX_PLANS = 4096


def resident_mib():
    gc.collect()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


@HUGE
class EnduranceTest(backends.BackendTest):
    def products(self, shapes):
        """One program for them all. Its operands are ones, so each result is its K."""
        args = jax.device_put([(np.ones((m, k), "f"), np.ones((k, n), "f")) for m, k, n in shapes])
        program = jax.jit(lambda args: [self.matmul(x, w) for x, w in args])

        def run():
            for y, (_, k, _) in zip(program(args), shapes, strict=True):
                self.assertTrue((np.asarray(y) == k).all())

        return run

    @parameterized.parameters("cpu", "host-nothing", "cuda")
    def test_100_000_calls_over_1000_shapes_leave_memory_flat(self, backend):
        self.use(backend)
        # Two threads share the larger products, which are too slow for the host double.
        step = 3 if backend.startswith("host") else 17
        shapes = list(itertools.product(range(1, 10 * step, step), repeat=3))
        programs = [self.products(shapes[i::50]) for i in range(50)]
        sizes = []
        for _ in range(5):
            for run in programs * 20:
                run()
            sizes.append(resident_mib())
        # That would be 50 bytes a call.
        self.assertLess(sizes[-1] - sizes[0], 4, sizes)

    def test_the_plan_cache_is_bounded(self):
        self.use("host-nothing")
        shapes = list(itertools.product(range(1, 18), repeat=3))
        for i in range(50):
            self.products(shapes[i::50])()
        self.assertGreater(self.record()["heuristic"], MAX_PLANS)
        self.assertEqual(self.host.cached_plans(), MAX_PLANS)
