set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${JAX_GEMM_WERROR}>:-Werror>)

add_library(core STATIC core/binder.cc core/problem.cc core/validate.cc)
target_include_directories(core PUBLIC .)
# The compiler may not fuse a multiply with an add on its own: it could do so in one kernel and not
# in another, and their bits have to agree.
target_compile_options(core PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${warnings};-ffp-contract=off>")

add_library(
  cpu_backend STATIC
  cpu/driver/choice.cc cpu/driver/gemm.cc cpu/driver/grouped.cc cpu/driver/normalize.cc
  cpu/driver/operands.cc cpu/driver/quantized_rows.cc cpu/driver/recipe.cc cpu/driver/schedule.cc
  cpu/driver/worker.cc
  cpu/isa/list.cc cpu/isa/portable.cc
  cpu/system/features.cc cpu/system/lookahead.cc cpu/system/machine.cc cpu/system/parallel.cc
  cpu/system/scratch.cc)
target_link_libraries(cpu_backend PUBLIC core)
# Otherwise GCC puts the epilogue's interleaved chains back one after another.
target_compile_options(cpu_backend PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)

# Adds cpu/isa/<name>.cc, compiled with the remaining arguments.
function(add_isa name)
  target_sources(cpu_backend PRIVATE cpu/isa/${name}.cc)
  set_source_files_properties(cpu/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx2 ${avx2})
  if(JAX_GEMM_EMULATE_X86)
    # That header replaces the later intrinsics before the kernels see them.
    set(emulated ${avx2} -Wno-psabi -include "${CMAKE_CURRENT_SOURCE_DIR}/testing/emulated_x86.h")
    foreach(name avx512 avx512_bf16 avx512_vnni avx_vnni)
      add_isa(${name} ${emulated})
    endforeach()
    set_source_files_properties(cpu/system/features.cc PROPERTIES COMPILE_DEFINITIONS
                                                                  JAX_GEMM_EMULATE_X86)
  else()
    set(avx512 ${avx2} -mavx512f -mavx512bw)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12")
      # GCC 12 warns about the deliberately undefined values in its own intrinsics.
      list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
    add_isa(avx512 ${avx512})
    add_isa(avx512_bf16 ${avx512} -mavx512bf16)
    add_isa(avx512_vnni ${avx512} -mavx512vnni)
    add_isa(avx_vnni ${avx2} -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_isa(dotprod -march=armv8.2-a+dotprod)
  add_isa(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(JAX_GEMM_TESTING)
  find_package(Threads REQUIRED)
  foreach(test cpu_test parallel_test schedule_test)
    add_executable(${test} EXCLUDE_FROM_ALL testing/${test}.cc)
    target_link_libraries(${test} PRIVATE cpu_backend Threads::Threads)
  endforeach()
  target_sources(cpu_test PRIVATE testing/block_formats.cc testing/normalization.cc)
endif()

if(NOT JAX_GEMM_PYTHON)
  return()
endif()

add_library(xla_glue OBJECT xla/binding.cc xla/decode.cc xla/quantization.cc)
nanobind_build_library(nanobind-static AS_SYSINCLUDE)
target_link_libraries(xla_glue PUBLIC core nanobind-static)
target_include_directories(xla_glue SYSTEM PUBLIC "${xla_include}")

# The modules live beside jax_gemm and not inside it, so that a checkout in the working directory
# does not hide them.
function(add_native_module name)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE xla_glue)
  install(TARGETS ${name} LIBRARY DESTINATION _jax_gemm_native)
endfunction()

add_native_module(cpu xla/cpu_joint.cc xla/cpu_module.cc xla/joint_tensors.cc)
target_link_libraries(cpu PRIVATE cpu_backend)

include(cuda.cmake)
