set(EXPECTED_ISA "scalar" CACHE STRING "An instruction set that the kernel test must cover")

add_executable(kernel_test kernel_test.cc)
target_link_libraries(kernel_test PRIVATE kernel)
add_test(NAME kernel COMMAND kernel_test ${EXPECTED_ISA})
