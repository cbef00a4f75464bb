# Builds libgorgon_jni.so: the JNI glue, the Gorgon runtime and the packaged models' code.
cmake_minimum_required(VERSION 3.18)
project(gorgon_jni C)

include(models/objects.cmake)
if(NOT DEFINED MODEL_OBJECTS_${ANDROID_ABI})
    message(FATAL_ERROR "The models are compiled for arm64-v8a and x86_64, not for the ABI '${ANDROID_ABI}'.")
endif()
set(GORGON_MODEL_OBJECTS "${MODEL_OBJECTS_${ANDROID_ABI}}" CACHE STRING "" FORCE)
set(GORGON_MODEL_TABLE "${CMAKE_CURRENT_SOURCE_DIR}/models/table.c" CACHE FILEPATH "" FORCE)
set(GORGON_SHARED OFF CACHE BOOL "" FORCE)
set(GORGON_CHAT OFF CACHE BOOL "" FORCE)
add_subdirectory(runtime EXCLUDE_FROM_ALL)

add_library(gorgon_jni SHARED gorgon_jni.c)
set_target_properties(gorgon_jni PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_link_libraries(gorgon_jni PRIVATE gorgon::static)
# Devices with 16 KB pages refuse a library that is aligned for less.
target_link_options(gorgon_jni PRIVATE "LINKER:-z,max-page-size=16384,--exclude-libs,ALL,--no-undefined")
install(TARGETS gorgon_jni LIBRARY DESTINATION .)
