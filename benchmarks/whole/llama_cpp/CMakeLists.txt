# Builds llama.cpp's library for this machine, and the few functions through which we drive it.
cmake_minimum_required(VERSION 3.18)
project(llama_peer C CXX)

set(CMAKE_BUILD_TYPE Release)
set(BUILD_SHARED_LIBS ON)
set(GGML_NATIVE ON CACHE BOOL "")
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)

# ggml does all the arithmetic, and keeps its own options. Of the sources above it, only these few
# run in every step. The others load files and describe other models, and would take several times
# as long to compile if they were optimised.
target_compile_options(llama PRIVATE -O0)
set(each_step llama-batch.cpp llama-context.cpp llama-graph.cpp llama-kv-cache.cpp)
list(TRANSFORM each_step PREPEND ${LLAMA_SOURCE}/src/)
set_source_files_properties(${each_step} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O2)

add_library(llama_peer MODULE driver.cc)
target_compile_features(llama_peer PRIVATE cxx_std_17)
target_link_libraries(llama_peer PRIVATE llama)
