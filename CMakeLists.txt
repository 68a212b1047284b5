cmake_minimum_required(VERSION 3.22)
project(quickmatch LANGUAGES CXX)

option(QUICKMATCH_PYTHON "Build the PyTorch extension, and not the core alone" ON)
set(QUICKMATCH_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
set(QUICKMATCH_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/python/quickmatch" CACHE PATH
    "Where a developer's build writes the extension")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_FLAGS_DEBUG "-g1 -D_GLIBCXX_ASSERTIONS")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Constant folding must round as the generated code does, so the compiler may not fuse a * b + c.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
add_link_options(LINKER:--gc-sections LINKER:--as-needed LINKER:--exclude-libs,ALL)
if(QUICKMATCH_SANITIZE)
  add_compile_options(-fsanitize=${QUICKMATCH_SANITIZE} -fno-sanitize-recover=all -O1)
  add_link_options(-fsanitize=${QUICKMATCH_SANITIZE})
endif()

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=lld HAVE_LLD)
if(HAVE_LLD)
  add_link_options(-fuse-ld=lld)
endif()

find_package(Threads REQUIRED)
include(cmake/llvm.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     src/support/*.cpp src/ir/*.cpp src/passes/*.cpp src/backend/*.cpp src/cpu/*.cpp src/pjrt/*.cpp)
add_library(quickmatch_core STATIC ${core_sources})
target_include_directories(quickmatch_core PUBLIC src)
target_link_libraries(quickmatch_core PUBLIC static_llvm Threads::Threads ${CMAKE_DL_LIBS})

# Lowerings register themselves from static initializers, which a static library would drop.
file(GLOB_RECURSE lowering_sources CONFIGURE_DEPENDS src/lowerings/*.cpp)
add_library(quickmatch_lowerings OBJECT ${lowering_sources})
target_link_libraries(quickmatch_lowerings PUBLIC quickmatch_core)

file(GLOB_RECURSE lazy_sources CONFIGURE_DEPENDS src/lazy/*.cpp)
add_library(quickmatch_lazy STATIC ${lazy_sources})
target_link_libraries(quickmatch_lazy PUBLIC quickmatch_core)

find_package(GTest QUIET)
if(TARGET GTest::gmock)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(core_tests ${test_sources})
  target_include_directories(core_tests PRIVATE tests/cpp)
  target_compile_options(core_tests PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(core_tests PRIVATE quickmatch_lowerings quickmatch_lazy
                        GTest::gmock GTest::gtest_main)
  # The PJRT tests look for XLA's CPU plugin among Python's packages. It has no sanitizers.
  if(Python_EXECUTABLE AND NOT QUICKMATCH_SANITIZE)
    execute_process(COMMAND ${Python_EXECUTABLE} -c
                            "import sysconfig; print(sysconfig.get_path('platlib'), end='')"
                    OUTPUT_VARIABLE python_packages)
  endif()
  set_property(SOURCE tests/cpp/pjrt/backend_test.cpp PROPERTY
               COMPILE_DEFINITIONS PYTHON_PACKAGES="${python_packages}")
  set_property(SOURCE tests/cpp/harness/snapshot.cpp PROPERTY
               COMPILE_DEFINITIONS SOURCE_ROOT="${PROJECT_SOURCE_DIR}")
endif()

if(QUICKMATCH_PYTHON)
  include(cmake/torch.cmake)
  file(GLOB_RECURSE bridge_sources CONFIGURE_DEPENDS src/bridge/*.cpp)
  list(FILTER bridge_sources EXCLUDE REGEX "/src/bridge/autoload/")
  Python_add_library(_stub MODULE WITH_SOABI src/bridge/autoload/stub.cpp)
  target_link_libraries(_stub PRIVATE libtorch)
  Python_add_library(_C MODULE WITH_SOABI ${bridge_sources})
  target_link_libraries(_C PRIVATE quickmatch_lowerings quickmatch_lazy libtorch)
  add_dependencies(_C _stub)
  # Parsing these takes most of the time of each file in the bridge.
  target_precompile_headers(_C PRIVATE <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
  if(CCACHE)
    # Without these, ccache refuses any file that uses a precompiled header.
    set(sloppiness pch_defines,time_macros,include_file_ctime,include_file_mtime)
    set_target_properties(_C PROPERTIES CXX_COMPILER_LAUNCHER
                                        "env;CCACHE_SLOPPINESS=${sloppiness};${CCACHE}")
    target_compile_options(_C PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
  endif()
  if(SKBUILD)
    install(TARGETS _C LIBRARY DESTINATION quickmatch)
    install(TARGETS _stub LIBRARY DESTINATION quickmatch_autoload)
  else()
    set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${QUICKMATCH_PACKAGE_DIR})
    set_target_properties(_stub PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${QUICKMATCH_PACKAGE_DIR}_autoload)
  endif()
endif()
