"""The choice of back end, and hints for it."""

import dataclasses
import numbers
from typing import Literal

_BACKENDS = (None, "cpu", "cuda", "xla")


@dataclasses.dataclass(frozen=True)
class Config:
    """Picks a back end and gives it hints. Hints change speed, never meaning.

    Args:
      backend: `None` takes the native kernels where they serve and XLA elsewhere. `"cpu"`,
        `"cuda"` or `"xla"` runs there, or raises with the reason.
      avg_m, avg_n, avg_k: the sizes of an average group's `[M, K] @ [K, N]`, from which a grouped
        product chooses its tiles. By default they follow from the shapes. Dense products ignore
        them.
      sm_count: the number of SMs to plan for, or the most threads to use on a CPU. `None` and 0
        mean all.
      split_accumulator: `False` permits cuBLASLt's fast accumulation, which only fp8 has.
      max_workspace: the most workspace, in bytes, that one call on a GPU asks XLA for.
      autotune: on CUDA, times cuBLASLt's candidates on the first call of each problem, and keeps
        the fastest for the process. A result's last bits may then differ between processes.

    >>> jg.matmul(jnp.ones(3), jnp.ones((3, 2)), config=jg.Config(sm_count=1)).tolist()
    [3.0, 3.0]
    """

    backend: Literal["cpu", "cuda", "xla"] | None = None
    avg_m: int | None = None
    avg_n: int | None = None
    avg_k: int | None = None
    sm_count: int | None = None
    split_accumulator: bool = True
    max_workspace: int = 128 << 20
    autotune: bool = False

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"Config: unknown backend {self.backend!r}. Use one of {_BACKENDS}.")
        for name in ("avg_m", "avg_n", "avg_k", "sm_count", "max_workspace"):
            value = getattr(self, name)
            if value is None and name != "max_workspace":
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(f"Config: {name} must be a Python integer, but is {value!r}.")
            if value < 0:
                raise ValueError(
                    f"Config: {name} is {value}, and cannot be negative. "
                    "Leave it out to get the default."
                )
            object.__setattr__(self, name, int(value))
        for name in ("split_accumulator", "autotune"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"Config: {name} must be True or False, but is {value!r}.")
