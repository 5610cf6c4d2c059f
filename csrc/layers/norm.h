// Batch normalisation, as four passes over matrices of [rows, channels]. A pass is a formula for one element, and
// norm.cc and norm.cu each have one loop that serves them all.
//
// A formula takes up to two values, its channel's constants and the ReLU's bit, and gives up to two values. These are
// stored, or summed over each part of the rows. An input left out reads as 0, and a constant as its default.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"

namespace jo {

enum class MaskUse { kNone, kRead, kWrite };

struct PassDefaults {
  static constexpr int kInputs = 2, kOutputs = 2;
  static constexpr bool kSummed = false;
  static constexpr bool kShifted = false;  // whether the one constant is the first row of the part
  static constexpr MaskUse kMask = MaskUse::kRead;

  JO_HOST_DEVICE static int DefaultOf(int) { return 0; }

  template <typename A>
  JO_HOST_DEVICE static void Finish(const A*, int, A (&)[2]) {}
};

// Each part's mean, and its sum of squared deviations. Values are measured from one of them, so a large mean cancels
// before anything is squared.
struct MomentsPass : PassDefaults {
  static constexpr int kInputs = 1, kConstants = 1;
  static constexpr bool kSummed = true, kShifted = true;
  static constexpr MaskUse kMask = MaskUse::kNone;

  template <typename A>
  JO_HOST_DEVICE static void Apply(const A* shift, A x, A, bool, bool&, A (&out)[2]) {
    out[0] = x - *shift, out[1] = out[0] * out[0];
  }

  template <typename A>
  JO_HOST_DEVICE static void Finish(const A* shift, int rows, A (&sums)[2]) {
    const A mean = sums[0] / rows, squares = sums[1] - mean * sums[0];
    sums[0] = *shift + mean, sums[1] = squares < 0 ? A(0) : squares;
  }
};

struct NormalizePass : PassDefaults {
  enum { kMean, kFactor, kBias, kResidualMean, kResidualFactor, kConstants };
  static constexpr int kOutputs = 1;
  static constexpr MaskUse kMask = MaskUse::kWrite;

  JO_HOST_DEVICE static int DefaultOf(int constant) { return constant == kResidualFactor; }

  template <typename A>
  JO_HOST_DEVICE static void Apply(const A* k, A x, A residual, bool relu, bool& on, A (&out)[2]) {
    const A y = (x - k[kMean]) * k[kFactor] + k[kBias] + (residual - k[kResidualMean]) * k[kResidualFactor];
    on = y > 0, out[0] = (relu & (y <= 0)) ? A(0) : y;
  }
};

// The gradients for the bias and the factor.
struct ConstantsGradientPass : PassDefaults {
  enum { kMean, kConstants };
  static constexpr bool kSummed = true;

  template <typename A>
  JO_HOST_DEVICE static void Apply(const A* k, A cotangent, A x, bool, bool& on, A (&out)[2]) {
    out[0] = on ? cotangent : A(0), out[1] = out[0] * (x - k[kMean]);
  }
};

// The gradients for the input and the residual. The offset and the coefficient of `x - mean` carry the
// part of the gradient that flows through the batch statistics.
struct InputsGradientPass : PassDefaults {
  enum { kFactor, kMean, kOffset, kCoefficient, kConstants };

  template <typename A>
  JO_HOST_DEVICE static void Apply(const A* k, A cotangent, A x, bool, bool& on, A (&out)[2]) {
    out[1] = on ? cotangent : A(0), out[0] = out[1] * k[kFactor] + k[kOffset] + (x - k[kMean]) * k[kCoefficient];
  }
};

template <typename Pass, typename T>
struct PassParams {
  // A byte of the mask has a bit for each channel in 16 bytes of a row, so one GPU thread owns it.
  static constexpr int kMaskBits = 16 / sizeof(T);

  int batch, rows, channels;
  int part_rows = 0;  // if summed
  bool relu = false;
  Operand<T> inputs[2];
  Operand<Wide<T>> constants[Pass::kConstants];
  Operand<uint8_t> mask;  // all ones if left out

  T* outputs[2] = {};  // each may be left out, as may the new mask
  uint8_t* new_mask = nullptr;
  Wide<T>* sums[2] = {};  // [parts, channels]

  JO_HOST_DEVICE int mask_bytes() const { return CeilDiv(channels, kMaskBits); }

  JO_HOST_DEVICE Wide<T> Constant(int number, int item, int first_row, int channel) const {
    if constexpr (Pass::kShifted) return Widen(inputs[0][item][int64_t{first_row} * channels + channel]);
    return constants[number] ? constants[number][item][channel] : Pass::DefaultOf(number);
  }
};

template <typename Pass, typename T>
void RunPass(const CpuThreads& threads, const PassParams<Pass, T>& params);
template <typename Pass, typename T>
void RunPass(CudaStream stream, const PassParams<Pass, T>& params);

template <typename T>
using MomentsParams = PassParams<MomentsPass, T>;
template <typename T>
using NormalizeParams = PassParams<NormalizePass, T>;
template <typename T>
using ConstantsGradientParams = PassParams<ConstantsGradientPass, T>;
template <typename T>
using InputsGradientParams = PassParams<InputsGradientPass, T>;

}  // namespace jo

#define JO_INSTANTIATE_PASSES(Device)                                  \
  JO_INSTANTIATE_FOR_FLOATS(RunPass, Device, MomentsParams);           \
  JO_INSTANTIATE_FOR_FLOATS(RunPass, Device, NormalizeParams);         \
  JO_INSTANTIATE_FOR_FLOATS(RunPass, Device, ConstantsGradientParams); \
  JO_INSTANTIATE_FOR_FLOATS(RunPass, Device, InputsGradientParams)
