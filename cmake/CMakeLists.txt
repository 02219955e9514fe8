set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# Some pinned packages have no wheels for this Python, and their headers are the same in every wheel.
if(Python_VERSION VERSION_GREATER_EQUAL 3.15)
  file(READ "${PROJECT_SOURCE_DIR}/pyproject.toml" pyproject)
  string(REPLACE ";" "," pyproject "${pyproject}")
  string(REGEX MATCHALL "[a-z-]+==[0-9.]+, [^\n]* < '3.15'" pins "${pyproject}")
  list(TRANSFORM pins REPLACE ",.*" "")
  set(wheels "${PROJECT_BINARY_DIR}/wheels")
  file(REMOVE_RECURSE "${wheels}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip install --quiet --no-deps --no-compile --only-binary=:all:
            --python-version=3.14 --target "${wheels}" ${pins}
    COMMAND_ERROR_IS_FATAL ANY)
endif()

# Every header comes from a Python package of the build environment, never from a CUDA toolkit.
# That environment is new for each install, so only copies of its headers stay up to date.
function(package_headers package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import sys, importlib.metadata as m; sys.path[:0] = sys.argv[1:]; print(m.distribution('${package}').locate_file('${folder}'))"
            ${wheels}
    OUTPUT_VARIABLE path
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT IS_DIRECTORY "${path}")
    message(FATAL_ERROR "${package} is not installed: see build-system.requires in pyproject.toml")
  endif()
  set(copies "${PROJECT_BINARY_DIR}/headers/${package}/include")
  file(GLOB_RECURSE headers RELATIVE "${path}" "${path}/*")
  foreach(header IN LISTS headers)
    cmake_path(GET header PARENT_PATH parent)
    file(MAKE_DIRECTORY "${copies}/${parent}")
    file(COPY_FILE "${path}/${header}" "${copies}/${header}" ONLY_IF_DIFFERENT)
  endforeach()
  include_directories(SYSTEM "${copies}")
endfunction()

package_headers(jaxlib jaxlib/include)
package_headers(pybind11 pybind11/include)
package_headers(nvidia-cudnn-frontend include)
package_headers(nvidia-cudnn-cu12 nvidia/cudnn/include)
package_headers(nvidia-cuda-runtime-cu12 nvidia/cuda_runtime/include)
package_headers(nvidia-cuda-nvcc-cu12 nvidia/cuda_nvcc/include)
package_headers(nvidia-cuda-nvrtc-cu12 nvidia/cuda_nvrtc/include)
package_headers(nvidia-cuda-cccl-cu12 nvidia/cuda_cccl/include)

set(cuda "${PROJECT_SOURCE_DIR}/cuda")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${cuda}/*.cc")
Python_add_library(_native MODULE WITH_SOABI ${sources})
target_include_directories(_native PRIVATE "${cuda}")
target_compile_definitions(_native PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
target_compile_options(_native PRIVATE -O1 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION jax_cudnn_conv)
# Kernels are compiled at run time, and include each other by file name alone.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${cuda}/*.cu" "${cuda}/*.cuh")
install(FILES ${kernels} DESTINATION jax_cudnn_conv/kernels)
