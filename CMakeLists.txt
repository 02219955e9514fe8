cmake_minimum_required(VERSION 3.21...3.31)
project(jax_cudnn_conv LANGUAGES CXX)

# Each isolated build empties the top folder's CMakeFiles. A subfolder's objects are kept.
add_subdirectory(cmake)
