# Adds the CUTLASS instances to the CUDA module.

find_python_package(cutlass_package cutlass_library)
find_path(cutlass_include cutlass/cutlass.h HINTS "${cutlass_package}/source/include" NO_CACHE)
if(NOT cutlass_include)
  message(FATAL_ERROR "JAX_GEMM_CUTLASS=1, but CUTLASS was not found. Run: pip install nvidia-cutlass")
endif()

# Each takes about 4 GB to compile.
cmake_host_system_information(RESULT memory_mib QUERY AVAILABLE_PHYSICAL_MEMORY)
math(EXPR at_once "${memory_mib} / 6000 + 1")
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=${at_once})

function(add_cutlass_instance layout rows)
  set(name cutlass_${layout}_${rows})
  add_library(${name} OBJECT cuda/cutlass/instance.cu)
  target_link_libraries(${name} PRIVATE core)
  target_include_directories(${name} SYSTEM PRIVATE "${cutlass_include}" "${cublas_include}")
  target_compile_definitions(${name} PRIVATE JG_CUTLASS_LAYOUT=k${layout} JG_CUTLASS_ROWS=${rows} NDEBUG)
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 90a-real CUDA_STANDARD 20
                                           CUDA_VISIBILITY_PRESET hidden JOB_POOL_COMPILE cutlass)
  target_link_libraries(cuda PRIVATE ${name})
endfunction()

add_cutlass_instance(MkKn 64)
add_cutlass_instance(MkKn 128)
add_cutlass_instance(MkNk 64)
add_cutlass_instance(MkNk 128)
add_cutlass_instance(KmKn 128)
