cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES CXX)

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for whenever nvcc is found")
set(JAX_OPS_JAXLIB_DIR "" CACHE PATH "A jaxlib package to take XLA's FFI headers from (default: the installed one)")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Handlers built with newer FFI headers do not load on an older jaxlib, and one such handler breaks JAX's whole
# CPU backend. So the headers always come from the oldest supported release.
set(jaxlib_dir "${JAX_OPS_JAXLIB_DIR}")
if(NOT jaxlib_dir)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
file(STRINGS "${jaxlib_dir}/version.py" oldest_jaxlib REGEX "^_version = .0\\.10\\.2.$")
if(NOT oldest_jaxlib)
  message(FATAL_ERROR "jax_ops builds against jaxlib 0.10.2, and ${jaxlib_dir} is another version. "
                      "Let pip isolate the build, or point JAX_OPS_JAXLIB_DIR at a copy of jaxlib 0.10.2.")
endif()

# One module a platform: the same handlers and registry over that platform's kernels.
function(add_platform_module name build)
  nanobind_add_module(${name} NOMINSIZE xla_ffi/module.cc xla_ffi/registry.cc xla_ffi/call.cc ${ARGN})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${name} SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_definitions(${name} PRIVATE JO_MODULE=${name} JO_BUILD="${build}")
  # No fused multiply-add unless a kernel asks for it by name: indices must agree between the platforms.
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-trapping-math;-fno-math-errno;-fopenmp-simd>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")
  # GCC's unroll-and-jam turns loops over a few taps into scalar code.
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-loop-unroll-and-jam>")
  # Clang would report each loop that it leaves scalar, and each `&` that avoids a branch.
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:-Wno-pass-failed;-Wno-bitwise-instead-of-logical>")
  install(TARGETS ${name} LIBRARY DESTINATION jax_ops)
endfunction()

file(GLOB_RECURSE cpu_kernels CONFIGURE_DEPENDS csrc/*.cc)
add_platform_module(_cpu "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}" xla_ffi/context_cpu.cc ${cpu_kernels})

if(JAX_OPS_CUDA STREQUAL "AUTO")
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # look again: nvcc may have been installed since the last build
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(NOTICE "jax_ops: no working nvcc found, so only the CPU kernels are built")
    return()
  endif()
elseif(NOT JAX_OPS_CUDA)
  message(NOTICE "jax_ops: JAX_OPS_CUDA is off, so only the CPU kernels are built")
  return()
endif()

if(NOT "$ENV{CMAKE_CUDA_ARCHITECTURES}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CMAKE_CUDA_ARCHITECTURES}")
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards RESULT_VARIABLE no_cards ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  if(no_cards OR NOT cards)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  else()
    string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "${cards}")
    list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  endif()
endif()
set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
enable_language(CUDA)
set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
list(JOIN architectures " " architectures)
message(NOTICE "jax_ops: building the CUDA kernels for architectures ${architectures}")

file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS csrc/*.cu)
add_platform_module(_cuda "CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}" ${cuda_kernels})
target_compile_definitions(_cuda PRIVATE JO_CUDA)
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)  # so it imports where there is no driver
