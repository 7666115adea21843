# An ordinary CANN op project. Nothing in it knows of the simulator.
cmake_minimum_required(VERSION 3.16)
project(my_ops)

set(ASCEND_COMPUTE_UNIT ascend910b CACHE STRING "The chips to build for")
find_package(ASC REQUIRED)

npu_op_package(my_ops TYPE RUN CONFIG INSTALL_PATH ${CMAKE_BINARY_DIR} ENABLE_DEFAULT_PACKAGE_NAME_RULE False)

set(host_sources ${CMAKE_CURRENT_SOURCE_DIR}/op_host/my_silu.cpp)
npu_op_code_gen(SRC ${host_sources} PACKAGE my_ops OUT_DIR ${ASCEND_AUTOGEN_PATH})
file(GLOB aclnn_sources ${ASCEND_AUTOGEN_PATH}/aclnn_*.cpp)

npu_op_library(my_tiling TILING ${host_sources})
npu_op_library(my_aclnn ACLNN ${aclnn_sources})
npu_op_library(my_graph GRAPH ${host_sources} ${ASCEND_AUTOGEN_PATH}/op_proto.cc)
npu_op_kernel_library(my_kernels SRC_BASE ${CMAKE_CURRENT_SOURCE_DIR}/op_kernel TILING_LIBRARY my_tiling)

npu_op_package_add(my_ops LIBRARY my_tiling my_aclnn my_graph)
npu_op_package_add(my_ops LIBRARY my_kernels)
