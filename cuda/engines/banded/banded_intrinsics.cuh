// The PTX of a warp's 16-bit matrix products, which every card since Ampere has.
//
// A word of an 8x8 matrix is in row lane / 4, and columns lane % 4 * 2 and the next.
#pragma once

#include "elements.cuh"
#include "shared_memory.cuh"

// Lane 8 * i + row gives the place of that row of matrix i.
template <bool TRANSPOSES, int COUNT>
void load_matrices(int at, unsigned* words) {
#define LOAD_TWO(ORDER)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" ORDER ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(words[0]), "=r"(words[1])                                    \
               : "r"(shared_address(at)))
#define LOAD_FOUR(ORDER)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" ORDER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(shared_address(at)))
  if constexpr (COUNT == 2 && TRANSPOSES) LOAD_TWO(".trans");
  if constexpr (COUNT == 2 && !TRANSPOSES) LOAD_TWO("");
  if constexpr (COUNT == 4 && TRANSPOSES) LOAD_FOUR(".trans");
  if constexpr (COUNT == 4 && !TRANSPOSES) LOAD_FOUR("");
}

// Adds a product of 16 rows and 8 columns, over DEPTH matrices. `rows` has the upper and the lower
// matrix of each depth, and `columns` the transposed ones. The sums are the upper matrix's two, and
// then the lower one's.
template <int DEPTH>
void multiply_matrices(float* sums, const unsigned* rows, const unsigned* columns) {
  if constexpr (DEPTH == 1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32." PTX_TYPE "." PTX_TYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows[0]), "r"(rows[1]), "r"(columns[0]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]));
  }
}
