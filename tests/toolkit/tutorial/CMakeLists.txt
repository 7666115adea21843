# An op project in the manner of CANN's tutorials: its tiling data is declared with macros, on the host only.
cmake_minimum_required(VERSION 3.16)
project(tutorial)
find_package(ASC REQUIRED)

npu_op_package(tutorial TYPE RUN)
npu_op_code_gen(SRC op_host/echo_tiling.cpp PACKAGE tutorial OUT_DIR ${ASCEND_AUTOGEN_PATH})
npu_op_library(tutorial_tiling TILING op_host/echo_tiling.cpp)
npu_op_library(tutorial_aclnn ACLNN ${ASCEND_AUTOGEN_PATH}/aclnn_echo_tiling.cpp)
# The kernel compiles only after the generated tiling structs, so its suffix keeps clang-tidy away.
npu_op_kernel_sources(tutorial_kernels OP_TYPE EchoTiling KERNEL_FILE echo_tiling.asc)
npu_op_kernel_library(tutorial_kernels SRC_BASE op_kernel TILING_LIBRARY tutorial_tiling)
npu_op_package_add(tutorial LIBRARY tutorial_tiling tutorial_aclnn tutorial_kernels)
