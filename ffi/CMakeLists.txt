cmake_minimum_required(VERSION 3.18)
project(jax_fused_ffi LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers are missing: install jaxlib for ${Python_EXECUTABLE}.")
endif()

add_library(jax_fused_ffi MODULE
  cuda_driver.cc handler.cc hip_driver.cc inquiry.cc interpreter.cc launcher.cc plan.cc probe.cc
  staging.cc stamp.cc)
set_target_properties(jax_fused_ffi PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
target_include_directories(jax_fused_ffi SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(jax_fused_ffi PRIVATE -Wall -Wextra -Wconversion -Wshadow)
target_link_libraries(jax_fused_ffi PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS jax_fused_ffi LIBRARY DESTINATION jax_fused/_runtime)
