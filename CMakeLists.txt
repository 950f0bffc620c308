cmake_minimum_required(VERSION 3.20)
project(ort_strategy LANGUAGES NONE)

option(ORT_STRATEGY_SANITIZE "Build the kernels with AddressSanitizer and UBSan" OFF)

# The kernels only add speed, so a machine that cannot build them still gets the Python package.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32)
  # MSVC has no vector extensions, and there GCC spills wide vectors to a stack that it has not aligned for them.
  set(compilers "Clang")
else()
  set(compilers "GNU|Clang")
endif()
if(NOT MSVC AND CMAKE_CXX_COMPILER_ID MATCHES ${compilers} AND "cxx_std_20" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  set(CMAKE_CXX_STANDARD 20)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("
    #include <bit>
    #include <span>
    int main() { return std::bit_cast<int>(0.0f); }" HAS_CXX20_LIBRARY)
endif()
if(NOT HAS_CXX20_LIBRARY)
  message(WARNING "No Clang, or outside Windows GCC, with C++20 was found: installing without native kernels.")
  return()
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include_directories(csrc)
add_compile_options(-Wall -Wextra -Wno-psabi)
if(ORT_STRATEGY_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_compile_definitions(ORT_STRATEGY_SANITIZE)
  add_link_options(${sanitizers})
endif()

function(add_native_library target)
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "")
  if(MINGW)
    # Windows does not come with this C++ library.
    target_link_options(${target} PRIVATE -static -pthread)
  endif()
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS ${target} LIBRARY DESTINATION ort_strategy/lib)
endfunction()

file(GLOB glue_sources CONFIGURE_DEPENDS csrc/ort/*.cpp csrc/torch/*.cpp)
add_library(glue OBJECT ${glue_sources})

function(add_operator_library target)
  add_native_library(${target} $<TARGET_OBJECTS:glue> ${ARGN})
  if(NOT APPLE AND NOT WIN32)
    # Scratch memory and torch's tensors can outlive the session which loaded the library.
    target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic)
  endif()
endfunction()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
# An instruction that stands for two must round as they do.
set(tile_options -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Interleaves the long chains of `erf` and the like, which GCC does not do by itself on x86.
  list(APPEND tile_options -fschedule-insns -fsched-pressure)
endif()
set_source_files_properties(csrc/cpu/rows/tile_functions.cpp PROPERTIES COMPILE_OPTIONS "${tile_options}"
                            SKIP_PRECOMPILE_HEADERS ON)

# One library for each instruction set, so that the linker can never mix their copies of an inline function.
function(add_kernels isa)
  add_operator_library(kernels_${isa} ${kernel_sources})
  # A third of the time of a build would go into reading these again for each file.
  target_precompile_headers(kernels_${isa} PRIVATE <algorithm> <cmath> <functional> <memory> <string> <vector>
                            <cpu/simd.h>)
  # Neither flag changes how NaN, infinity or the order of a sum is treated.
  target_compile_options(kernels_${isa} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

add_native_library(cpu_probe csrc/probe/cpu_probe.cpp)
add_kernels(portable)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  file(GLOB provider_sources CONFIGURE_DEPENDS csrc/cuda/*.cpp)
  add_operator_library(cuda_provider ${provider_sources})
  add_native_library(cuda_interop csrc/cuda/interop/interop.cpp csrc/cuda/interop/symbols.cpp)
endif()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
if(TARGETS_X86_64)
  # csrc/probe/cpu_probe.cpp asks the CPU for these same features.
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

check_cxx_symbol_exists(__aarch64__ "" TARGETS_ARM64)
if(TARGETS_ARM64)
  # GCC's early scheduling hoists the loads of a product's tile, which then no longer fits in the registers.
  add_kernels(neon -DORT_STRATEGY_NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
