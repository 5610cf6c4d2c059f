# find_package(jax_ops) reads this file, which gives one function:
#
#   jax_ops_add_library(<name> [SOURCES files...] [CPU files...] [CUDA files...] [DESTINATION folder])
#
# It makes the targets <name>_cpu and, where there is nvcc, <name>_cuda. SOURCES are compiled for both, as C++ and as
# CUDA. With DESTINATION, the libraries are installed there. In Python, jax_ops.extend.load opens them.

enable_language(CXX)
include("${CMAKE_CURRENT_LIST_DIR}/jaxlib_version.cmake")  # that of the FFI headers in the kit
include("${CMAKE_CURRENT_LIST_DIR}/platforms.cmake")
jax_ops_enable_cuda()
get_filename_component(jax_ops_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)

function(jax_ops_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" DESTINATION "SOURCES;CPU;CUDA")
  if(given_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "jax_ops_add_library: put SOURCES, CPU or CUDA before ${given_UNPARSED_ARGUMENTS}")
  endif()

  set(cpu_sources ${given_SOURCES} ${given_CPU})
  set(cpu_runtime xla_ffi/context_cpu.cc csrc/elementwise/tile_cpu.cc)
  set(cuda_runtime xla_ffi/cublas.cu)
  set(cuda_sources "")
  if(jax_ops_has_cuda)
    # A file has one language in CMake, so CUDA gets each shared one through a file that includes it.
    foreach(source IN LISTS given_SOURCES)
      get_filename_component(source "${source}" ABSOLUTE)
      list(LENGTH cuda_sources number)
      set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${name}_${number}.cu")
      file(CONFIGURE OUTPUT "${wrapper}" CONTENT "#include \"@source@\"\n" @ONLY)
      list(APPEND cuda_sources "${wrapper}")
    endforeach()
    list(APPEND cuda_sources ${given_CUDA})
  endif()

  foreach(platform cpu cuda)
    if(NOT ${platform}_sources)
      continue()
    endif()
    set(target ${name}_${platform})
    set(runtime xla_ffi/call.cc xla_ffi/exports.cc ${${platform}_runtime})
    list(TRANSFORM runtime PREPEND "${jax_ops_INCLUDE_DIR}/")
    add_library(${target} MODULE ${${platform}_sources} ${runtime})
    set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX .so)
    target_include_directories(${target} SYSTEM PRIVATE "${jax_ops_INCLUDE_DIR}")
    target_compile_options(${target} PRIVATE "$<$<CONFIG:>:-O3>")
    jax_ops_set_platform(${target} ${platform})
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
      target_link_options(${target} PRIVATE "LINKER:--no-undefined")
    endif()
    if(given_DESTINATION)
      install(TARGETS ${target} LIBRARY DESTINATION "${given_DESTINATION}")
    endif()
  endforeach()
endfunction()
