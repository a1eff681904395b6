# The optional CUDA library, and its host double for the tests.

if(JAX_GEMM_CUTLASS STREQUAL "1")
  message(NOTICE "jax_gemm: JAX_GEMM_CUTLASS=1 no longer adds any kernels. It only demands the CUDA "
                 "library, as JAX_GEMM_CUDA=1 does.")
endif()

set(cuda_demand "")
if(JAX_GEMM_CUDA MATCHES "^(1|13)$")
  set(cuda_demand "JAX_GEMM_CUDA=${JAX_GEMM_CUDA}")
elseif(JAX_GEMM_CUTLASS STREQUAL "1")
  set(cuda_demand "JAX_GEMM_CUTLASS=1")
endif()

macro(without_cuda reason)
  if(cuda_demand)
    message(FATAL_ERROR "${cuda_demand}, but ${reason}.")
  endif()
  message(STATUS "jax_gemm: building without CUDA, because ${reason}")
  return()
endmacro()

if(JAX_GEMM_CUDA STREQUAL "0")
  without_cuda("JAX_GEMM_CUDA=0")
endif()

include(nvcc.cmake)
choose_nvcc("${cuda_demand}")
find_nvcc_problem(nvcc_problem)
if(nvcc_problem)
  without_cuda("${nvcc_problem}")
endif()
choose_cuda_architectures()
enable_language(CUDA)

string(REGEX MATCH "^[0-9]+" cuda_major "${CMAKE_CUDA_COMPILER_VERSION}")
find_python_package(nvidia_package nvidia)
list(TRANSFORM nvidia_package APPEND "/cu${cuda_major}/include" OUTPUT_VARIABLE wheel_includes)
find_path(cublas_include cublasLt.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${wheel_includes}
          NO_CACHE)
if(NOT cublas_include)
  without_cuda("cublasLt.h was found neither in the CUDA toolkit nor in the nvidia-cublas wheel")
endif()

# All that the real module and the host double share. A new file in these folders needs no entry here.
file(GLOB backend_sources CONFIGURE_DEPENDS cuda/hopper/*.cc cuda/kernels/*.cc cuda/lt/*.cc
                                            cuda/routes/*.cc cuda/stages/*.cc)
add_library(cuda_backend OBJECT ${backend_sources} cuda/gemm.cc cuda/vendor/gpu.cc
                                cuda/vendor/load_lt.cc xla/cuda_handler.cc xla/cuda_probes.cc
                                xla/cuda_signature.cc)
target_link_libraries(cuda_backend PUBLIC xla_glue ${CMAKE_DL_LIBS})
target_include_directories(cuda_backend SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
                                                      "${cublas_include}")
include(record.cmake)

# wgmma exists on sm_90a alone, so this kernel is built for that whatever the others are.
add_library(hopper_kernel OBJECT cuda/hopper/kernel.cu)
target_link_libraries(hopper_kernel PRIVATE core)
target_include_directories(hopper_kernel SYSTEM PRIVATE "${cublas_include}")
set_target_properties(hopper_kernel PROPERTIES CUDA_ARCHITECTURES 90a-real)

# The runtime is linked statically and cuBLASLt is found on first use, so this loads anywhere.
add_native_module(cuda xla/cuda_module.cc cuda/vendor/nvidia.cc cuda/kernels/dense.cu
                  cuda/kernels/encoded.cu cuda/kernels/encoded_half.cu cuda/kernels/encoded_panels.cu
                  cuda/kernels/grouped.cu cuda/kernels/lt_groups.cu cuda/kernels/recipe.cu
                  cuda/kernels/split_k.cu)
target_link_libraries(cuda PRIVATE cuda_backend hopper_kernel)
foreach(target cuda hopper_kernel)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static
                                             CUDA_VISIBILITY_PRESET hidden)
  if(JAX_GEMM_WERROR)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
  endif()
endforeach()

if(JAX_GEMM_TESTING)
  file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS testing/host/*.cc)
  add_native_module(cuda_host ${host_sources})
  # Its models of the intrinsics take the place of the headers in cuda/intrinsics.
  target_include_directories(cuda_host BEFORE PRIVATE testing/host/include)
  target_link_libraries(cuda_host PRIVATE cuda_backend)
  # Kernels reuse shared memory under another type, as CUDA allows between two barriers.
  target_compile_options(cuda_host PRIVATE -fno-strict-aliasing)
endif()
