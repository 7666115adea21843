# The simulated chip. Link it whole, once per process, into the library that launches kernels.
file(GLOB ascsim_device_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*.cpp)
add_library(ascsim_device STATIC ${ascsim_device_sources})
target_compile_features(ascsim_device PUBLIC cxx_std_17)
target_include_directories(ascsim_device
    PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
    PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/../include/ascendc)
target_link_libraries(ascsim_device PRIVATE ${CMAKE_DL_LIBS})
# No contraction: a product and a sum must round separately on every host.
target_compile_options(ascsim_device PRIVATE -O2 -ffp-contract=off -fno-strict-aliasing -Wall -Wextra)
set_source_files_properties(arithmetic.cpp conversion.cpp unified_buffer.cpp
    PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")
set_target_properties(ascsim_device PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    # The standard headers take longer to compile than these sources do, so several share a translation unit.
    UNITY_BUILD ON
    UNITY_BUILD_BATCH_SIZE 13
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
