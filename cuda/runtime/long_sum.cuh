// The sum of what a block's threads have left in shared memory.
#pragma once

// A plain running total of hundreds of terms rounds away the mean of data far from zero, so what
// each addition loses is kept beside it. Terms join in fours, which makes that cheap.
template <typename Value>
Value long_sum(const Value* first, int count, int stride) {
  auto term = [=](int i) { return i < count ? first[i * stride] : 0; };
  Value total = 0, lost = 0;
#pragma unroll 2
  for (int i = 0; i < count; i += 4) {
    Value four = (term(i) + term(i + 1)) + (term(i + 2) + term(i + 3));
    Value sum = total + four, taken = sum - total;
    lost += (total - (sum - taken)) + (four - taken);
    total = sum;
  }
  return lost == lost ? total + lost : total;  // An infinite total makes it NaN.
}
