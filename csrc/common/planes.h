// A stack of pictures, channels first or last.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// In elements.
struct Strides {
  int pixel;
  int64_t channel;
};

struct Planes {
  int count, height, width, channels;
  bool channels_first;

  JO_HOST_DEVICE int pixels() const { return height * width; }
  JO_HOST_DEVICE int pixel_stride() const { return channels_first ? 1 : channels; }
  JO_HOST_DEVICE int64_t channel_stride() const { return channels_first ? pixels() : 1; }
  JO_HOST_DEVICE Strides strides() const { return {pixel_stride(), channel_stride()}; }
  JO_HOST_DEVICE int64_t Offset(int64_t picture) const { return picture * pixels() * channels; }

  // Whether every pixel's channels are whole, aligned runs of 16 bytes.
  template <typename T>
  JO_HOST_DEVICE bool IsPacked(const T* data) const {
    return !channels_first && channels * sizeof(T) % 16 == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }
};

}  // namespace jo
