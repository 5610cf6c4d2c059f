# How kernels are compiled, in jax_ops itself and in libraries built against it.

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for whenever that is possible")
include("${CMAKE_CURRENT_LIST_DIR}/cuda_plan.cmake")

# Sets jax_ops_has_cuda. If so, it enables the language and sets CMAKE_CUDA_ARCHITECTURES. If not, jax_ops_no_cuda has the
# cause and the cure.
macro(jax_ops_enable_cuda)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # look again: the toolkit may have been repaired since the last build
  endif()
  if(JAX_OPS_CUDA)
    jax_ops_plan_cuda()
  else()
    set(jax_ops_no_cuda "JAX_OPS_CUDA was off. Turn it on, put nvcc on the PATH")
  endif()

  # CMake would try out the compiler with CUDAARCHS as it stands, and fail on an architecture that the plan leaves out.
  set(jax_ops_cudaarchs "$ENV{CUDAARCHS}")
  unset(ENV{CUDAARCHS})
  if(NOT jax_ops_no_cuda AND JAX_OPS_CUDA STREQUAL "AUTO")
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      string(CONCAT jax_ops_no_cuda "nvcc cannot compile a test program (-DJAX_OPS_CUDA=ON shows why). "
                                    "Set CUDAHOSTCXX to a C++ compiler that it supports")
    endif()
  endif()

  if(NOT jax_ops_no_cuda)
    set(jax_ops_has_cuda ON)
    set(CMAKE_CUDA_ARCHITECTURES "${jax_ops_architectures}")
    enable_language(CUDA)
    list(JOIN jax_ops_architectures " " jax_ops_architectures)
    message(NOTICE "jax_ops: building the CUDA kernels for architectures ${jax_ops_architectures}")
  elseif(JAX_OPS_CUDA AND NOT JAX_OPS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "jax_ops: JAX_OPS_CUDA is on, but ${jax_ops_no_cuda}.")
  else()
    set(jax_ops_has_cuda OFF)
    message(NOTICE "jax_ops: building only the CPU kernels, since ${jax_ops_no_cuda} and build again for the GPU's.")
  endif()
  set(ENV{CUDAARCHS} "${jax_ops_cudaarchs}")
endmacro()

# Adds a function that tells what the library was built with. jax_ops/core/builds.py reads it.
function(_jax_ops_record_build target platform)
  set(record "jaxlib=${jax_ops_jaxlib_version}\n")
  if(platform STREQUAL "cuda")
    # The target is asked, since a project may give it other architectures later.
    string(APPEND record "compiler=CUDA ${CMAKE_CUDA_COMPILER_VERSION}\n"
                         "architectures=$<JOIN:$<TARGET_PROPERTY:${target},CUDA_ARCHITECTURES>, >\n")
  else()
    string(APPEND record "compiler=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\nno_cuda=${jax_ops_no_cuda}\n")
  endif()
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${target}_build.cc")
  set(declaration [[extern "C" __attribute__((visibility("default"))) const char* jax_ops_build_v1()]])
  file(GENERATE OUTPUT "${source}" CONTENT "${declaration} { return R\"record(${record})record\"; }\n")
  target_sources(${target} PRIVATE "${source}")
endfunction()

# Gives a target the settings of `platform`, which is cpu or cuda.
function(jax_ops_set_platform target platform)
  _jax_ops_record_build(${target} ${platform})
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
    # The stronger compression needs a driver for CUDA 12.4, which only a build with CUDA 13 can count on.
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
      target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>")
    endif()
    target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Static)  # so it loads where there is no driver
  endif()
endfunction()
