cmake_minimum_required(VERSION 3.22)
project(jaxoffload LANGUAGES CXX)

option(JAXOFFLOAD_WERROR "Treat warnings as errors" OFF)
option(JAXOFFLOAD_SIMDE "Emulate AVX-512 with SIMDe, for tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE cpp)
# Contraction would let each instruction set round differently.
target_compile_options(settings INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno
                                          $<$<BOOL:${JAXOFFLOAD_WERROR}>:-Werror>)
target_link_libraries(settings INTERFACE Threads::Threads)

add_library(kernel STATIC cpp/kernel/dispatch.cc cpp/kernel/kernel.cc cpp/kernel/thread_pool.cc)
target_link_libraries(kernel PUBLIC settings)

# Compiles the loops once more, for one instruction set. Further arguments are compiler flags.
function(add_isa isa)
  add_library(loops_${isa} OBJECT cpp/kernel/loops.cc)
  target_link_libraries(loops_${isa} PRIVATE settings)
  target_compile_options(loops_${isa} PRIVATE ${ARGN})
  target_compile_definitions(loops_${isa} PRIVATE JAXOFFLOAD_ISA=${isa} JAXOFFLOAD_ISA_NAME="${isa}"
                                                  JAXOFFLOAD_SIMD_HEADER="kernel/simd/${isa}.h")
  target_sources(kernel PRIVATE $<TARGET_OBJECTS:loops_${isa}>)
endfunction()

add_isa(scalar)
if(JAXOFFLOAD_SIMDE)
  target_compile_definitions(settings INTERFACE JAXOFFLOAD_SIMDE)
  add_isa(avx512 -mavx2 -mfma -mf16c -Wno-psabi -Wno-ignored-attributes)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The packed loop gains a tenth if GCC interleaves its long chains, and keeps constants in memory
  # rather than building them anew from integer registers. Not in the C++ tests: with sanitizers,
  # that scheduling takes minutes.
  if(SKBUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(tuning -fschedule-insns -fsched-pressure -mtune-ctrl=^inter_unit_moves_to_vec)
  endif()
  add_isa(avx2 -mavx2 -mfma -mf16c ${tuning})
  # GCC 12 warns of the undefined registers in its own AVX-512 headers.
  add_isa(avx512 -mavx512f -mavx512dq -mavx512bw
          $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
endif()

add_library(pipeline STATIC cpp/cuda/driver.cc cpp/cuda/pipeline.cc)
target_link_libraries(pipeline PUBLIC kernel ${CMAKE_DL_LIBS})

add_library(direct STATIC cpp/cuda/device.cc cpp/cuda/host_driver.cc cpp/direct/disk.cc
                          cpp/direct/fence.cc cpp/direct/handover.cc cpp/direct/lane.cc
                          cpp/direct/link.cc cpp/direct/sum.cc)
target_link_libraries(direct PUBLIC pipeline)

if(NOT SKBUILD)
  enable_testing()
  add_subdirectory(cpp/tests)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# jaxlib refuses handlers built against headers newer than its own: see pyproject.toml.
if(NOT JAXLIB_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

nanobind_add_module(_native NB_SUPPRESS_WARNINGS cpp/python/module.cc cpp/python/arrays.cc
                    cpp/python/direct.cc cpp/ffi/handlers.cc cpp/ffi/transfers.cc)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_native PRIVATE direct)
install(TARGETS _native LIBRARY DESTINATION jaxoffload)
