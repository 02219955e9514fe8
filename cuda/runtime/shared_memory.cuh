// A block's dynamic shared memory. Places in it are byte offsets from its start.
#pragma once

extern __shared__ __align__(1024) unsigned char shared_bytes[];

template <typename T>
T* shared(int offset) {
  return reinterpret_cast<T*>(shared_bytes + offset);
}

unsigned shared_address(int offset) { return __cvta_generic_to_shared(shared_bytes) + offset; }
