"""Why a stock product stays with XLA, in the words that `explain` prints."""

import enum


class Reason(enum.Enum):
    unreached = "a stock product that no accelerate reaches"
    skipped = "accelerate's skip matches its scope"
    platform = "there are no kernels for this platform"
    types = "the kernels do not take its dtypes or its precision"
    unusual = "it has a weak or unreduced type, or an option that the kernels lack"
    narrow = "XLA is as fast for so narrow a product"
    small = "XLA is as fast for so small a product"
    loop = "XLA is as fast for few rows in a loop that stays in the cache"
    computed = "for so few rows, XLA can compute the other operand as it reads it"
    strided = "the kernels are slow when a batch axis is the contiguous one"
    cublas = "XLA calls cuBLASLt too, and there is too little to fuse"
    fused = "XLA fuses it with a reduction, which saves storing an array"
