# The stand-in toolkit. Installed, it has CANN's layout and serves as ASCEND_HOME_PATH for any op project.
cmake_minimum_required(VERSION 3.22)
project(ascsim LANGUAGES CXX)

find_package(Threads REQUIRED)
add_subdirectory(device)

function(ascsim_library target)
    add_library(${target} SHARED ${ARGN})
    target_compile_features(${target} PRIVATE cxx_std_17)
    target_compile_options(${target} PRIVATE -O1 -Wall -Wextra)
    target_include_directories(${target} PRIVATE include host)
    # -Bsymbolic: a call within the library must not reach a function of the real CANN that has the same name.
    target_link_options(${target} PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
    set_target_properties(${target} PROPERTIES
        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
        INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
    install(TARGETS ${target} LIBRARY DESTINATION toolkit/lib64)
endfunction()

# The chip and the aclnn runtime, under a name of their own so that they can share a process with CANN.
file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp)
ascsim_library(ascsim ${host_sources})
target_link_libraries(ascsim PRIVATE
    -Wl,--whole-archive ascsim_device -Wl,--no-whole-archive Threads::Threads ${CMAKE_DL_LIBS})

install(DIRECTORY include/ DESTINATION toolkit/include)
install(DIRECTORY cmake/ DESTINATION toolkit/lib64/cmake PATTERN __pycache__ EXCLUDE)
