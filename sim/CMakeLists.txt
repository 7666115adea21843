# The stand-in toolkit. Installed, it has CANN's layout and serves as ASCEND_HOME_PATH for any op project.
cmake_minimum_required(VERSION 3.22)
project(ascsim LANGUAGES CXX)

find_package(Threads REQUIRED)
add_subdirectory(device)

function(ascsim_library target folder)
    add_library(${target} SHARED ${ARGN})
    target_compile_features(${target} PRIVATE cxx_std_17)
    target_compile_options(${target} PRIVATE -O2 -Wall -Wextra)
    target_include_directories(${target} PRIVATE include host)
    # -Bsymbolic: a call within the library must not reach a function of the real CANN that has the same name.
    target_link_options(${target} PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
    set_target_properties(${target} PROPERTIES
        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
        INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
    install(TARGETS ${target} LIBRARY DESTINATION toolkit/${folder})
endfunction()

# The chip and the aclnn runtime, under a name of their own so that they can share a process with CANN.
file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp)
ascsim_library(ascsim lib64 ${host_sources})
set_target_properties(ascsim PROPERTIES UNITY_BUILD ON)
target_link_libraries(ascsim PRIVATE
    -Wl,--whole-archive ascsim_device -Wl,--no-whole-archive Threads::Threads ${CMAKE_DL_LIBS})

# The same under CANN's names, for a process that has no CANN: torch_npu on the virtual NPU, or a C program.
ascsim_library(ascendcl lib64 acl/core_limits.cpp acl/devices.cpp acl/hccl.cpp acl/memory.cpp
                              acl/streams.cpp acl/stubs.cpp)
ascsim_library(nnopbase lib64 acl/nnopbase.cpp host/acl_meta.cpp)
target_link_libraries(ascendcl PRIVATE ascsim)
target_link_libraries(nnopbase PRIVATE ascsim ascendcl)

# torch_npu links or opens these too, and looks up a few of libascendcl's functions through them.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(name acl_op_compiler acl_tdt_channel ge_runner graph hccl opapi)
    ascsim_library(${name} lib64 ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
    target_link_libraries(${name} PRIVATE -Wl,--no-as-needed ascendcl)
endforeach()

# A libopapi for a benchmark of the host's time, which puts this folder first on the library path.
ascsim_library(empty_operators timing acl/empty_operators.cpp)
target_link_libraries(empty_operators PRIVATE ascsim -Wl,--no-as-needed nnopbase)
set_target_properties(empty_operators PROPERTIES OUTPUT_NAME opapi LIBRARY_OUTPUT_DIRECTORY timing)

# torch_npu refuses a toolkit without these folders, and a wheel cannot hold an empty one.
file(CONFIGURE OUTPUT README CONTENT "torch_npu expects this folder to exist.\n")
foreach(folder compiler opp runtime)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/README DESTINATION toolkit/${folder})
endforeach()

install(DIRECTORY include/ DESTINATION toolkit/include)
install(DIRECTORY cmake/ DESTINATION toolkit/lib64/cmake PATTERN __pycache__ EXCLUDE)
