cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES CXX)

include(cmake/platforms.cmake)
include(cmake/jaxlib.cmake)
jax_ops_enable_cuda()

# The sampling kernels take longest to compile, so they start first and no core is left idle at the end.
function(find_kernels result extension)
  file(GLOB_RECURSE slowest CONFIGURE_DEPENDS csrc/sampling/*.${extension})
  file(GLOB_RECURSE all CONFIGURE_DEPENDS csrc/*.${extension})
  list(PREPEND all ${slowest})
  list(REMOVE_DUPLICATES all)
  set(${result} ${all} PARENT_SCOPE)
endfunction()

# Each platform has one library: the same handlers and registry over that platform's kernels. The dot in the file's
# name tells tools that walk the package that it is not a Python module.
function(add_kernel_library platform)
  set(target kernels_${platform})
  add_library(${target} MODULE ${ARGN} xla_ffi/registry.cc xla_ffi/call.cc xla_ffi/exports.cc)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME _kernels.${platform} SUFFIX .so)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${target} SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_definitions(${target} PRIVATE JO_BUILD)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-stack-protector>")
  jax_ops_set_platform(${target} ${platform})
  install(TARGETS ${target} LIBRARY DESTINATION jax_ops)
endfunction()

# The registry only reads arguments, and takes half as long to compile like this.
set_source_files_properties(xla_ffi/registry.cc PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O1>")

find_kernels(cpu_kernels cc)
add_kernel_library(cpu ${cpu_kernels} xla_ffi/context_cpu.cc)

if(jax_ops_has_cuda)
  find_kernels(cuda_kernels cu)
  add_kernel_library(cuda ${cuda_kernels} xla_ffi/cublas.cu)
endif()

# The kit for outside ops. Its few .cc files ship as source, so that each library is built by one compiler.
set(CMAKE_INSTALL_MESSAGE NEVER)
include(cmake/kit_files.cmake)
foreach(file IN LISTS kit_files)
  cmake_path(GET file PARENT_PATH folder)
  install(FILES ${file} DESTINATION jax_ops/include/${folder})
endforeach()
install(FILES xla_ffi/extend/jax_ops.h DESTINATION jax_ops/include)
install(DIRECTORY "${jaxlib_dir}/include/xla/ffi/api" DESTINATION jax_ops/include/xla/ffi)
file(CONFIGURE OUTPUT jaxlib_version.cmake CONTENT "set(jax_ops_jaxlib_version ${jax_ops_jaxlib_version})\n")
install(FILES cmake/jax_opsConfig.cmake cmake/platforms.cmake cmake/cuda_plan.cmake
              "${PROJECT_BINARY_DIR}/jaxlib_version.cmake"
        DESTINATION jax_ops/cmake)
