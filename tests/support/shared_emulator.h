// Takes the place of kernels/shared_memory.cuh. Every use is checked for bounds.
#pragma once

#include "elements.cuh"

namespace {

alignas(1024) char shared_bytes[SHARED_BYTES];

template <typename T>
T* shared(int offset) {
  if (offset < 0 || offset + sizeof(T) > SHARED_BYTES || offset % alignof(T)) ++faults, offset = 0;
  return reinterpret_cast<T*>(shared_bytes + offset);
}

}  // namespace
