set(EXPECTED_ISA "scalar" CACHE STRING "An instruction set that the kernel test must cover")
set(CUDA_HEADERS "" CACHE PATH "A folder with cuda.h, such as the plan extra brings")
if(NOT EXISTS "${CUDA_HEADERS}/cuda.h")
  message(FATAL_ERROR "The tests need -DCUDA_HEADERS=FOLDER, with cuda.h in it. See .ci/native.")
endif()

add_executable(kernel_test kernel_test.cc)
target_link_libraries(kernel_test PRIVATE kernel)
add_test(NAME kernel COMMAND kernel_test ${EXPECTED_ISA})

add_library(cuda_abi_test OBJECT cuda_abi_test.cc)
target_link_libraries(cuda_abi_test PRIVATE settings)
target_include_directories(cuda_abi_test SYSTEM PRIVATE "${CUDA_HEADERS}")

# The simulated card without its kernels and libraries, as the libcuda.so.1 that our code loads.
set(simulator "${PROJECT_SOURCE_DIR}/simulator")
file(GLOB card_sources CONFIGURE_DEPENDS "${simulator}/card/*.cc" "${simulator}/driver/*.cc")
list(FILTER card_sources EXCLUDE REGEX "modules.cc$")
add_library(card SHARED ${card_sources})
set_target_properties(card PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
target_link_libraries(card PRIVATE settings)
target_include_directories(card PUBLIC "${simulator}")
target_include_directories(card SYSTEM PUBLIC "${CUDA_HEADERS}")

foreach(name IN ITEMS pipeline link)
  add_library(${name}_cases OBJECT ${name}_test.cc)
  target_link_libraries(${name}_cases PUBLIC direct card)
  add_executable(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${name}_cases)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)  # Their likeliest failure is a hang.
endforeach()

# Builds one of those tests with a fault in one of our files. It must fail, and say `message`.
function(plant fault test file right wrong message)
  set(path "${PROJECT_SOURCE_DIR}/cpp/${file}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" sound)
  string(REPLACE "${right}" "${wrong}" faulty "${sound}")
  if("${faulty}" STREQUAL "${sound}")
    message(FATAL_ERROR "${file} no longer has: ${right}")
  endif()
  file(CONFIGURE OUTPUT ${fault}.cc CONTENT "@faulty@" @ONLY)
  add_executable(${fault} "${CMAKE_CURRENT_BINARY_DIR}/${fault}.cc")
  target_compile_options(${fault} PRIVATE -Wno-unused)
  target_link_libraries(${fault} PRIVATE ${test}_cases)
  add_test(NAME planted_${fault} COMMAND sh -c "$<TARGET_FILE:${fault}> 2>&1 | cat")
  set_tests_properties(planted_${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${message}" TIMEOUT 600)
endfunction()

plant(missing_wait link direct/link.cc
      "device_.call(&Driver::follow_event, stream, up_.entered(fetched_), 0)" "(void)0"
      "failed: x ==|ThreadSanitizer: data race")
plant(copy_across_a_border link direct/lane.cc
      "device_.pin_bytes - cuda::AddressOf(start) % device_.pin_bytes" "SIZE_MAX"
      "refused a copy across the border of a pinned range")
plant(device_pointer_on_the_cpu pipeline cuda/pipeline.cc
      "if (on_device_[i]) ArraysOf(tile)[i]->data = Buffer(slot, i)" "(void)0"
      "the CPU touched device memory")
