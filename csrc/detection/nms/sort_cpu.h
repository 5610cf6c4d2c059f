// Sorting by rank on the CPU.
#pragma once

#include <algorithm>
#include <utility>

#include "csrc/detection/nms/sort.h"

namespace jo {

// Sorts `keys`, which must come in order of index, and returns whichever of the two buffers holds the result.
// A stable radix sort on the score alone, which has no branches to mispredict.
template <typename T>
const RankKey<T>* SortByRank(RankKey<T>* keys, RankKey<T>* spare, int count) {
  constexpr int kDigits = sizeof(T), kFewKeys = 48;
  if (count <= kFewKeys) {
    std::sort(keys, keys + count);
    return keys;
  }
  const auto digit = [](const RankKey<T>& key, int place) { return key.order >> 8 * place & 0xff; };
  int starts[kDigits][256] = {};
  for (int i = 0; i < count; ++i) {
    for (int place = 0; place < kDigits; ++place) ++starts[place][digit(keys[i], place)];
  }
  for (int place = 0; place < kDigits; ++place) {
    if (starts[place][digit(keys[0], place)] == count) continue;
    int total = 0;
    for (int& start : starts[place]) total += std::exchange(start, total);
    for (int i = 0; i < count; ++i) spare[starts[place][digit(keys[i], place)]++] = keys[i];
    std::swap(keys, spare);
  }
  return keys;
}

}  // namespace jo
