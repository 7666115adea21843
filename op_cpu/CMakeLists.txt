cmake_minimum_required(VERSION 3.22)
project(normkit_cpu LANGUAGES CXX)

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(normkit_cpu SHARED api.cpp column_sum.cpp context.cpp loss.cpp operand.cpp operators.cpp row_grid.cpp
                               softmax.cpp)
target_link_libraries(normkit_cpu PRIVATE OpenMP::OpenMP_CXX)

function(normkit_cpu_settings target)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_options(${target} PRIVATE -O2 -fopenmp-simd -fno-math-errno -ffp-contract=fast -Wall -Wextra)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                             VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# Compiles the one kernel source for an instruction set. api.cpp picks among the tables at run time.
function(normkit_cpu_instruction_set name)
  set(target normkit_cpu_${name})
  add_library(${target} OBJECT simd/kernels.cpp)
  normkit_cpu_settings(${target})
  target_compile_definitions(${target} PRIVATE NK_KERNEL_TABLE=k${name}Kernels)
  target_compile_options(${target} PRIVATE ${ARGN})
  target_sources(normkit_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

normkit_cpu_settings(normkit_cpu)
set_target_properties(normkit_cpu PROPERTIES UNITY_BUILD ON)
# Only an x86-64 without AVX2 needs this one, and -O1 halves its time to compile.
normkit_cpu_instruction_set(Baseline -DNK_PORTABLE -O1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  normkit_cpu_instruction_set(Avx2 -mavx2 -mfma -mf16c)
  normkit_cpu_instruction_set(Avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  normkit_cpu_instruction_set(Neon)
endif()
