"""An encoder beside ONNX Runtime: the cases, their contenders, and their targets."""

import dataclasses
import functools
from collections.abc import Callable

from benchmarks.whole import files, onnx_minilm
from benchmarks.whole.contest import OURS, Contender, Contest, Options
from benchmarks.whole.encoding import lowest_cosine

PACKED = f"{OURS}, packed"
SPEED_TARGET, COSINE_TARGET = 1.0, 0.998


@dataclasses.dataclass(frozen=True)
class EncoderCase:
    int8: bool

    @property
    def name(self) -> str:
        return f"MiniLM {'int8' if self.int8 else 'float32'}"

    def contest(self, options: Options) -> Contest:
        from benchmarks.whole import jax_minilm

        batches = jax_minilm.batches()
        expected = files.kept_results(
            options.cache / "MiniLM",
            [ids for ids, _ in (batches.scored, *batches.timed.values())],
            lambda: jax_minilm.start("stock", batches).results(),
        )
        forms: dict[str, jax_minilm.Form] = (
            {OURS: "int8"} if self.int8 else {OURS: "accelerate", PACKED: "packed"}
        )
        starters: dict[str, Callable[[], Contender]] = {
            name: functools.partial(jax_minilm.start, form, batches) for name, form in forms.items()
        }
        for name, fused in (("ONNX Runtime", False), ("ONNX Runtime, fused", True)):
            path = onnx_minilm.model(options.cache, fused=fused, int8=self.int8)
            starters[name] = functools.partial(onnx_minilm.start, path, batches)
        bound = 0.9 if self.int8 else 0.99999
        judge = functools.partial(lowest_cosine, expected, len(batches.scored[0]), bound)
        return Contest(starters, judge, rounds=21)


CASES = [EncoderCase(int8=False), EncoderCase(int8=True)]
