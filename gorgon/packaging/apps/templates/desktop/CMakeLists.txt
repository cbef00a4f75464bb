# Builds the Gorgon runtime and gorgon-chat with the packaged models' code inside.
cmake_minimum_required(VERSION 3.16)
set(CMAKE_OSX_ARCHITECTURES "arm64;x86_64" CACHE STRING "")
set(CMAKE_OSX_DEPLOYMENT_TARGET "12.0" CACHE STRING "")
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(gorgon_package C)

include(models/objects.cmake)
set(GORGON_MODEL_OBJECTS "${MODEL_OBJECTS}" CACHE STRING "" FORCE)
set(GORGON_MODEL_TABLE "${CMAKE_CURRENT_SOURCE_DIR}/models/table.c" CACHE FILEPATH "" FORCE)
add_subdirectory(runtime)
