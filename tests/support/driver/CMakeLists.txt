cmake_minimum_required(VERSION 3.26)
project(fp8kit_driver LANGUAGES CXX)

add_subdirectory(../../../csrc core)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE fp8kit_core)
