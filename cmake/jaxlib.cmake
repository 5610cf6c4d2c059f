# Finds XLA's FFI headers, and sets jaxlib_dir and jax_ops_jaxlib_version.
#
# Handlers built with one jaxlib's headers load on later ones, but on an earlier one they would break JAX's whole CPU
# backend. So pyproject.toml asks for the oldest that the Python has, and each library records the version for the
# import to check.
set(JAX_OPS_JAXLIB_DIR "" CACHE PATH "A jaxlib package to take XLA's FFI headers from (default: the installed one)")

set(jaxlib_dir "${JAX_OPS_JAXLIB_DIR}")
if(NOT jaxlib_dir)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
if(NOT EXISTS "${jaxlib_dir}/version.py" OR NOT EXISTS "${jaxlib_dir}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "jax_ops: ${jaxlib_dir} is not a jaxlib package with XLA's FFI headers. "
                      "JAX_OPS_JAXLIB_DIR must be a folder that holds version.py and include/.")
endif()

# An upgrade in place changes the headers, so it must change the recorded version too.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${jaxlib_dir}/version.py")
file(STRINGS "${jaxlib_dir}/version.py" jax_ops_jaxlib_version REGEX "^_version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" jax_ops_jaxlib_version "${jax_ops_jaxlib_version}")
if(NOT jax_ops_jaxlib_version VERSION_GREATER_EQUAL 0.10.2)
  message(FATAL_ERROR "jax_ops needs the headers of jaxlib 0.10.2 or later, got '${jax_ops_jaxlib_version}' in "
                      "${jaxlib_dir}. Let pip isolate the build, or point JAX_OPS_JAXLIB_DIR at a later one.")
endif()
