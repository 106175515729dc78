set(EXPECTED_ISA "scalar" CACHE STRING "An instruction set that the kernel test must cover")

add_executable(kernel_test kernel_test.cc)
target_link_libraries(kernel_test PRIVATE kernel)
add_test(NAME kernel COMMAND kernel_test ${EXPECTED_ISA})

add_library(simulated_device STATIC simulated_device.cc)
target_link_libraries(simulated_device PUBLIC pipeline)

add_executable(pipeline_test pipeline_test.cc)
target_link_libraries(pipeline_test PRIVATE simulated_device)
add_test(NAME pipeline COMMAND pipeline_test)

add_executable(link_test link_test.cc)
target_link_libraries(link_test PRIVATE direct simulated_device)
add_test(NAME link COMMAND link_test)
set_tests_properties(link PROPERTIES TIMEOUT 600)  # Its likeliest failure is a hang.

set(CUDA_HEADERS "" CACHE PATH "A folder with cuda.h, to check cuda/driver.h against")
if(CUDA_HEADERS)
  add_library(cuda_abi_test OBJECT cuda_abi_test.cc)
  target_link_libraries(cuda_abi_test PRIVATE settings)
  target_include_directories(cuda_abi_test SYSTEM PRIVATE "${CUDA_HEADERS}")
endif()
