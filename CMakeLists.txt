# The CANN op package. The same description builds with the real toolkit and with the stand-in in sim/:
# whichever ASCEND_HOME_PATH names. cmake/op_package.py runs it.
cmake_minimum_required(VERSION 3.16)
project(normkit_ops)

# Set first, because find_package(ASC) checks it.
set(ASCEND_COMPUTE_UNIT ascend910b ascend910_93 CACHE STRING "The chips to build for: Atlas A2 and A3")
set(ASCEND_CHECK_OPTYPE_DUPLICATE ON CACHE BOOL "Refuse an op type that CANN has too (from CANN 9.0)")
find_package(ASC REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

file(GLOB host_sources CONFIGURE_DEPENDS op_host/*.cpp)
file(GLOB inference_sources CONFIGURE_DEPENDS op_graph/*.cpp)
file(GLOB prototype_headers CONFIGURE_DEPENDS op_graph/*_proto.h)

# CANN 8.5 does not know this chip's name, so the OpDefs mention it only when it is built for.
if("ascend950" IN_LIST ASCEND_COMPUTE_UNIT)
    set(chip_options -DNK_ASCEND950)
endif()
# CANN's code generator would run two jobs for each of the host's processors, whatever a container's quota.
if(DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
    set(jobs JOBS $ENV{CMAKE_BUILD_PARALLEL_LEVEL})
endif()

npu_op_package(normkit TYPE RUN CONFIG INSTALL_PATH ${CMAKE_BINARY_DIR} ENABLE_DEFAULT_PACKAGE_NAME_RULE False)

npu_op_code_gen(SRC ${host_sources} PACKAGE normkit OUT_DIR ${ASCEND_AUTOGEN_PATH} ${jobs}
                COMPILE_OPTIONS -std=c++17 ${chip_options})
file(GLOB aclnn_sources ${ASCEND_AUTOGEN_PATH}/aclnn_*.cpp)

npu_op_library(normkit_tiling TILING ${host_sources})
npu_op_library(normkit_aclnn ACLNN ${aclnn_sources})
# GE gets the generated prototypes. Those in op_graph/ define the same classes, and ship only as headers.
npu_op_library(normkit_graph GRAPH ${host_sources} ${inference_sources} ${ASCEND_AUTOGEN_PATH}/op_proto.cc)
target_compile_options(normkit_tiling PRIVATE ${chip_options})
target_compile_options(normkit_graph PRIVATE ${chip_options})

# The kernels order their pipes themselves, and that is how the simulator checks them.
# ASCSIM_STRICT makes the simulator's warnings faults, and means nothing to CANN.
npu_op_kernel_options(normkit_kernels ALL OPTIONS --cce-auto-sync=off -DASCSIM_STRICT)
npu_op_kernel_library(normkit_kernels SRC_BASE ${CMAKE_CURRENT_SOURCE_DIR}/op_kernel TILING_LIBRARY normkit_tiling)

npu_op_package_add(normkit LIBRARY normkit_tiling normkit_aclnn normkit_graph)
npu_op_package_add(normkit LIBRARY normkit_kernels)
npu_op_package_add(normkit FILES ${prototype_headers} TYPE GRAPH)
