// For a problem with a prologue: three warps of streamed.cu's feeder load the source's boxes, and
// take each through the steps where it landed, while the writers multiply the one before it.
//
// The layer has no strides, so an item has one box for each slab.
#pragma once

#include "hopper_unit.cuh"
#include "streamed_rings.cuh"

constexpr int PREPARERS = 96, LINES_AT_ONCE = PREPARERS / LINE_VECTORS;

// The box number i of this block.
struct Box {
  bool exists;
  Corner corner;

  explicit Box(unsigned i) {
    unsigned item = blockIdx.x + i / SLABS * gridDim.x;
    exists = item < ITEMS;
    corner = Item(item).corner(i % SLABS, 0);
  }

  // Padding is zero after the steps too, so it stays as the copy left it.
  bool is_inside(unsigned pixel) const {
    bool inside = pixel < SPAN_PIXELS;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      inside &= corner.at[3 - axis] + pixel % SPAN[axis] < unsigned(SOURCE_SIZE[axis]);
      pixel /= SPAN[axis];
    }
    return inside;
  }
};

void apply_prologue(const Box& box, int start, const PrologueSteps<VECTOR>& steps) {
  constexpr int AT_ONCE = 2;
  int vector = threadIdx.x % LINE_VECTORS;
#pragma unroll 1
  for (int first = (threadIdx.x - 32) / LINE_VECTORS; first < SPAN_PIXELS;
       first += AT_ONCE * LINES_AT_ONCE) {
    Words<16> raw[AT_ONCE] = {};
    auto line = [&](int i) { return first + i * LINES_AT_ONCE; };
    // As the copy swizzles it.
    auto at = [&](int i) { return start + line(i) * SOURCE_LINE + (vector ^ line(i) % 8) * 16; };
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (line(i) < SPAN_PIXELS) raw[i] = *shared<Words<16>>(at(i));
    }
    // Without branches, so that the lines' special functions overlap.
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      float values[VECTOR], unused;
#pragma unroll
      for (int j = 0; j < VECTOR; ++j)
        values[j] = steps.apply(j, Element::get(raw[i].word, j), unused);
#pragma unroll
      for (int j = 0; j < 4; ++j) hold(raw[i].word[j] = Element::word(values, VECTOR, j));
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (box.is_inside(line(i))) *shared<Words<16>>(at(i)) = raw[i];
    }
  }
}

void prepare(const Tensors& tensors) {
  Boxes loading, boxes;
  for (unsigned i = 0; Box(i).exists; ++i) {
    // No box is sent for ahead of time: waiting for its slot would hold up this one.
    Box box(i);
    if (threadIdx.x == 32) send_box(tensors, box.corner, loading);
    __syncwarp();
    int channel = box.corner.at[0] + threadIdx.x % LINE_VECTORS * VECTOR;
    int sample = box.corner.at[BATCH_IS_AXIS ? 3 : 4];
    PrologueSteps<VECTOR> steps;
    // The weights of channels beyond the last are zero.
    steps.load<SAMPLE>(tensors.operands, {0, int64(sample) * SOURCE_CHANNELS, channel},
                       channel < SOURCE_CHANNELS);
    wait(boxes.landed(), boxes.parity);
    apply_prologue(box, boxes.start(), steps);
    publish_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ready(boxes));
    boxes.advance();
  }
}
