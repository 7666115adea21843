# An op project for testing the stand-in toolkit. Its one operator reports what its tiling and kernel were given.
cmake_minimum_required(VERSION 3.16)
project(probe)
find_package(ASC REQUIRED)

npu_op_package(probe TYPE RUN)
npu_op_code_gen(SRC op_host/probe.cpp PACKAGE probe OUT_DIR ${ASCEND_AUTOGEN_PATH})
npu_op_library(probe_tiling TILING op_host/probe.cpp)
npu_op_library(probe_graph GRAPH op_host/probe.cpp)
npu_op_library(probe_aclnn ACLNN ${ASCEND_AUTOGEN_PATH}/aclnn_probe_v2.cpp)
npu_op_kernel_sources(probe_kernels OP_TYPE ProbeV2 KERNEL_FILE probe.cpp)
npu_op_kernel_options(probe_kernels ProbeV2 OPTIONS -DPROBE_STEP=5 --cce-auto-sync=off
                      -mllvm -cce-aicore-jump-expand=true)
npu_op_kernel_library(probe_kernels SRC_BASE op_kernel TILING_LIBRARY probe_tiling)
npu_op_package_add(probe LIBRARY probe_tiling probe_graph probe_aclnn probe_kernels)
