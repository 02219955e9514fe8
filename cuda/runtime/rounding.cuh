// For cards from before Ampere, which have no instruction for it.
#pragma once

// From the bits of a float32, with ties to even. A NaN is kept from rounding to infinity or zero.
unsigned nearest_bfloat16(unsigned bits) {
  bool nan = (bits & 0x7fffffff) > 0x7f800000;
  return nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
