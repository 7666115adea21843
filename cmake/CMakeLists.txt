# What needs only a C++ compiler: the CPU kernels and the stand-in toolkit. setup.py builds this first, and then
# the op project at the repository's root against each toolkit.
cmake_minimum_required(VERSION 3.22)
project(normkit_host LANGUAGES CXX)

add_subdirectory(../op_cpu op_cpu)
add_subdirectory(../sim sim)

install(TARGETS normkit_cpu LIBRARY DESTINATION .)
