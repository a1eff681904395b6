// The CUDA handler, shared by the real module and the one that tests run on the host.
#pragma once

#include <nanobind/nanobind.h>

#include "cuda/gemm.h"
#include "xla/decode.h"

namespace jax_gemm {

// The two stages of a call.
xla::ffi::Error InitializeCudaGemm(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                                   RawAttributes attributes);
xla::ffi::Error ExecuteCudaGemm(cudaStream_t stream, xla::ffi::RemainingArgs args,
                                xla::ffi::RemainingRets rets, RawAttributes attributes);

// The same for the call that quantises an operand of a training recipe.
xla::ffi::Error InitializeCudaQuantize(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                                       RawAttributes attributes);
xla::ffi::Error ExecuteCudaQuantize(cudaStream_t stream, xla::ffi::RemainingArgs args,
                                    xla::ffi::RemainingRets rets, RawAttributes attributes);

// Defines the module's functions. From then on, they and the stages walk these routes.
void DefineCudaBackend(nanobind::module_& module, XLA_FFI_Handler* handler,
                       cuda::Routes module_routes);

}  // namespace jax_gemm
