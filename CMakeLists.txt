cmake_minimum_required(VERSION 3.18...3.31)
project(jax_cudnn_conv LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Every header comes from a Python package of the build environment, never from a CUDA toolkit.
function(package_headers package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('${package}').locate_file('${folder}'))"
    OUTPUT_VARIABLE path
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT IS_DIRECTORY "${path}")
    message(FATAL_ERROR "${package} is not installed: see build-system.requires in pyproject.toml")
  endif()
  include_directories(SYSTEM "${path}")
endfunction()

package_headers(jaxlib jaxlib/include)
package_headers(nvidia-cudnn-frontend include)
package_headers(nvidia-cudnn-cu12 nvidia/cudnn/include)
package_headers(nvidia-cuda-runtime-cu12 nvidia/cuda_runtime/include)
package_headers(nvidia-cuda-nvcc-cu12 nvidia/cuda_nvcc/include)
package_headers(nvidia-cuda-nvrtc-cu12 nvidia/cuda_nvrtc/include)
package_headers(nvidia-cuda-cccl-cu12 nvidia/cuda_cccl/include)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cc)
pybind11_add_module(_native NO_EXTRAS ${sources})
target_include_directories(_native PRIVATE cuda)
target_compile_definitions(_native PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
target_compile_options(_native PRIVATE -O1 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION jax_cudnn_conv)
# Kernels are compiled at run time, and include each other by file name alone.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS cuda/*.cu cuda/*.cuh)
install(FILES ${kernels} DESTINATION jax_cudnn_conv/kernels)
