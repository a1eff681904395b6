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
    # These say why a product reads a float copy of quantised weights, wherever it runs.
    decoded_shared = "its dequantised weights have another use, so they are stored as floats"
    decoded_steps = "its weights have a scale or offset for each step of K, so XLA dequantises them"
    decoded_form = "the kernels do not take its weights in this form, so XLA dequantises them"
    decoded_slow = "it is as fast to let XLA dequantise its weights"
    decoded_gpu = "on a GPU, XLA can dequantise its weights inside its own product"
