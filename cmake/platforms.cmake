# How kernels are compiled, in jax_ops itself and in libraries built against it.

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for whenever nvcc is found")

# Sets jax_ops_has_cuda, and if so enables the language and chooses CMAKE_CUDA_ARCHITECTURES.
macro(jax_ops_enable_cuda)
  set(jax_ops_has_cuda ON)
  if(JAX_OPS_CUDA STREQUAL "AUTO")
    if(NOT CMAKE_CUDA_COMPILER)
      unset(CMAKE_CUDA_COMPILER CACHE)  # look again: nvcc may have been installed since the last build
    endif()
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      message(NOTICE "jax_ops: no working nvcc found, so only the CPU kernels are built")
      set(jax_ops_has_cuda OFF)
    endif()
  elseif(NOT JAX_OPS_CUDA)
    message(NOTICE "jax_ops: JAX_OPS_CUDA is off, so only the CPU kernels are built")
    set(jax_ops_has_cuda OFF)
  endif()
  if(jax_ops_has_cuda)
    jax_ops_choose_architectures()
    enable_language(CUDA)
    list(JOIN CMAKE_CUDA_ARCHITECTURES " " jax_ops_architectures)
    message(NOTICE "jax_ops: building the CUDA kernels for architectures ${jax_ops_architectures}")
  endif()
endmacro()

function(jax_ops_choose_architectures)
  if(NOT "$ENV{CMAKE_CUDA_ARCHITECTURES}" STREQUAL "")
    set(chosen "$ENV{CMAKE_CUDA_ARCHITECTURES}")
  elseif(CMAKE_CUDA_ARCHITECTURES)
    return()
  else()
    execute_process(
      COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE cards RESULT_VARIABLE no_cards ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
    if(no_cards OR NOT cards)
      set(chosen 80-real 90)
    else()
      string(REPLACE "." "" chosen "${cards}")
      list(REMOVE_DUPLICATES chosen)
    endif()
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${chosen}" PARENT_SCOPE)
endfunction()

# Gives a target the settings of `platform`, which is cpu or cuda.
function(jax_ops_set_platform target platform)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_compile_features(${target} PRIVATE cxx_std_17)
  # No fused multiply-add unless a kernel asks for it by name: indices must agree between the platforms.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-trapping-math;-fno-math-errno;-fopenmp-simd>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")
  # GCC's unroll-and-jam turns loops over a few taps into scalar code.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-loop-unroll-and-jam>")
  # Clang would report each loop that it leaves scalar, and each `&` that avoids a branch.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:-Wno-pass-failed;-Wno-bitwise-instead-of-logical>")
  # Clang's `flatten` inlines one level only, and what `Vectorized` does not inline stays baseline code.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:SHELL:-mllvm -inline-threshold=30000>")
  if(platform STREQUAL "cuda")
    target_compile_features(${target} PRIVATE cuda_std_17)
    target_compile_definitions(${target} PRIVATE JO_CUDA)
    target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Static)  # so it loads where there is no driver
  endif()
endfunction()
