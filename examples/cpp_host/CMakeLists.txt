# cubin-launcher build ops.py --arch sm_90 --out build
# cmake -S . -B build/host -DCMAKE_PREFIX_PATH=$PWD/build/ops && cmake --build build/host
# build/host/linked && build/host/strided && build/host/by_path build/ops/libops.so
cmake_minimum_required(VERSION 3.18)
project(cpp_host CXX)

find_package(ops CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The hosts make their own buffers and streams with the driver API. The library needs no cuda.h.
find_path(CUDA_INCLUDE_DIR cuda.h PATHS /usr/local/cuda/include REQUIRED)
find_library(CUDA_DRIVER NAMES cuda libcuda.so.1 PATHS /usr/local/cuda/lib64/stubs REQUIRED)
include_directories(SYSTEM ${CUDA_INCLUDE_DIR})

add_executable(linked linked.cc)
target_link_libraries(linked PRIVATE ops::ops Threads::Threads ${CUDA_DRIVER})

add_executable(strided strided.cc)
target_link_libraries(strided PRIVATE ops::ops ${CUDA_DRIVER})

add_executable(by_path by_path.cc)
target_compile_features(by_path PRIVATE cxx_std_17)
target_link_libraries(by_path PRIVATE tvm_ffi::shared ${CUDA_DRIVER})
