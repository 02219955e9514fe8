// The PTX that only Hopper has: tensor copies, their barriers, and warpgroup matrix products.
#pragma once

#include "elements.cuh"
#include "shared_memory.cuh"

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Through a shuffle, so that the compiler knows it to be the same for the whole warp.
int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Among COUNT threads that have the same `team`.
template <int COUNT>
void sync_team(int team = 0) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(COUNT) : "memory");
}

template <int FROM, int TO>
void resize_registers() {
  if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TO));
  if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TO));
}

// Lets tensor copies and matrix products see what this thread has stored in shared memory.
void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

void init_barrier(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

void arrive(int barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

void arrive_expecting(int barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

void wait(int barrier, int parity) {
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra AGAIN;}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// A box's corner, from the channel to the sample. Loads give zeros outside the tensor.
struct Corner {
  int at[5];
};
#define CORNER(c) "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])

void load_box(const TensorMap& map, Corner corner, int to, int barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%6], [%5, {%0, %1, %2, %3, %4}], [%7];" ::CORNER(corner),
      "l"(&map), "r"(shared_address(to)), "r"(shared_address(barrier))
      : "memory");
}

void load_bytes(const void* from, int bytes, int to, int barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

void store_box(const TensorMap& map, Corner corner, int from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%5, {%0, %1, %2, %3, %4}], [%6];" ::
          CORNER(corner),
      "l"(&map), "r"(shared_address(from))
      : "memory");
}

void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last PENDING groups of stores have left shared memory.
template <int PENDING>
void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

float round_to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// An operand of a product, in lines of `line_bytes`: 128 or 64, swizzled, or 16. Groups of eight
// lines lie `group_stride` apart, and the next lines across lie `across_stride` away.
struct Matrix {
  int start, line_bytes, group_stride, across_stride;
  int shift = 0;  // A constant apart from the start, so that a descriptor costs one addition.

  Matrix shifted(int bytes) const {
    return {start, line_bytes, group_stride, across_stride, shift + bytes};
  }

  unsigned long long descriptor() const {
    unsigned low = shared_address(start) / 16 + (shift / 16 + (across_stride / 16 << 16));
    unsigned high = group_stride / 16 | (line_bytes == 128 ? 1u : line_bytes == 64 ? 2u : 0u) << 30;
    return static_cast<unsigned long long>(high) << 32 | low;
  }
};

// The compiler must not move a use of the sums between the start of the products and their end.
template <int COUNT>
void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

void finish_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define SUMS_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define SUMS_64 \
  SUMS_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define SUMS_96 \
  SUMS_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define SUMS_128 \
  SUMS_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define SUMS_160 \
  SUMS_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define SUMS_192 \
  SUMS_160 ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define SUMS_224                                                                               \
  SUMS_192                                                                                     \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113"
#define SUMS_256                                                                           \
  SUMS_224                                                                                 \
  ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, " \
  "%128, %129"
#define BIND_32 BIND_16(0)
#define BIND_64 BIND_32, BIND_16(16)
#define BIND_96 BIND_64, BIND_16(32)
#define BIND_128 BIND_96, BIND_16(48)
#define BIND_160 BIND_128, BIND_16(64)
#define BIND_192 BIND_160, BIND_16(80)
#define BIND_224 BIND_192, BIND_16(96)
#define BIND_256 BIND_224, BIND_16(112)
#define PRODUCT(N, TYPES, ORDER)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" SUMS_##N \
               "}, %0, %1, 1, 1, 1" ORDER ";"                             \
               : "+l"(a), "+l"(b), BIND_##N)
#define HALF_PRODUCT(N, TYPES)   \
  if constexpr (OVER_LINES)      \
    PRODUCT(N, TYPES, ", 1, 1"); \
  else                           \
    PRODUCT(N, TYPES, ", 0, 0")
#define PRODUCT_OF_WIDTH(N)                                       \
  if constexpr (COLUMNS == N && sizeof(Element) == 4) {           \
    PRODUCT(N, "k8.f32.tf32.tf32", "");                           \
  } else if constexpr (COLUMNS == N && SAME<Element, bfloat16>) { \
    HALF_PRODUCT(N, "k16.f32.bf16.bf16");                         \
  } else if constexpr (COLUMNS == N) {                            \
    HALF_PRODUCT(N, "k16.f32.f16.f16");                           \
  }

template <typename A, typename B>
constexpr bool SAME = false;
template <typename A>
constexpr bool SAME<A, A> = true;

// Adds a product of 64 rows and COLUMNS columns. It sums along 32 bytes of each line, or, if
// OVER_LINES, over 16 lines. Sum i of a thread is in the row 16 * warp + lane / 4 + i / 2 % 2 * 8
// and the column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <bool OVER_LINES, int COLUMNS>
void multiply(float* sums, Matrix rows, Matrix columns) {
  unsigned long long a = rows.descriptor(), b = columns.descriptor();
  PRODUCT_OF_WIDTH(32);
  PRODUCT_OF_WIDTH(64);
  PRODUCT_OF_WIDTH(96);
  PRODUCT_OF_WIDTH(128);
  PRODUCT_OF_WIDTH(160);
  PRODUCT_OF_WIDTH(192);
  PRODUCT_OF_WIDTH(224);
  PRODUCT_OF_WIDTH(256);
}

// One warp adds a TF32 product of 16 rows, 8 columns and depth 8. With r = lane / 4 and
// k = lane % 4, a thread has (r, k), (r + 8, k), (r, k + 4) and (r + 8, k + 4) of the rows, depths
// k and k + 4 of column r, and the sums of `multiply`.
void multiply_in_warp(float* sums, const unsigned (&rows)[4], const unsigned (&column)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : BIND_4(0)
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(column[0]), "r"(column[1]));
}
