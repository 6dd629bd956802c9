// A packed weight, as weight/cuda.rs writes it: [panel of 16 outputs][group of 32 inputs], in the order in which the
// lanes of a warp feed it to `mma`. A group is [step of 16 inputs][lane][8 values], and those 8 are the operands b0 and
// b1 for the panel's first 8 outputs, then for its second 8.
#pragma once
#include "cuda/common.cuh"

constexpr int kPanelColumns = 16;
constexpr int kGroupDepth = 32;
constexpr int kGroupValues = kPanelColumns * kGroupDepth;

// Inputs are padded with zeros to a multiple of this, so that every tile shape makes the same `mma` calls.
constexpr int kDepthUnit = 128;

__device__ __forceinline__ int padded(int depth) { return (depth + kDepthUnit - 1) / kDepthUnit * kDepthUnit; }

__device__ __forceinline__ int index_in_group(int column, int k) {
  const int owner = column % 8 * 4 + k % 8 / 2;
  return (k / 16 * kLanes + owner) * 8 + column / 8 * 4 + k % 16 / 8 * 2 + k % 2;
}

__device__ __forceinline__ float from_bf16(bf16 bits) { return __uint_as_float(uint32_t{bits} << 16); }

struct Bf16Weights {
  static constexpr int kGroupBytes = kGroupValues * sizeof(bf16);

  static __device__ __forceinline__ uint4 operands(const uint8_t* group, int step) {
    return reinterpret_cast<const uint4*>(group)[step * kLanes + lane()];
  }

  static __device__ __forceinline__ float value(const uint8_t* group, int column, int k) {
    return from_bf16(reinterpret_cast<const bf16*>(group)[index_in_group(column, k)]);
  }
};

// Each value is a signed byte, and behind them come 16 scales in bf16: those of outputs 0, 8, 1, 9 and so on. A weight
// is their product, rounded to bf16.
struct Int8Weights {
  static constexpr int kGroupBytes = kGroupValues + kPanelColumns * sizeof(bf16);

  static __device__ __forceinline__ uint4 operands(const uint8_t* group, int step) {
    const uint2 bytes = reinterpret_cast<const uint2*>(group)[step * kLanes + lane()];
    const uint32_t pair = reinterpret_cast<const uint32_t*>(group + kGroupValues)[fragment_row()];
    const float2 scales = {from_bf16(pair), from_bf16(pair >> 16)};
    return {widen(bytes.x, 0, scales.x), widen(bytes.x, 2, scales.x), widen(bytes.y, 0, scales.y),
            widen(bytes.y, 2, scales.y)};
  }

  static __device__ __forceinline__ float value(const uint8_t* group, int column, int k) {
    const float scale = from_bf16(reinterpret_cast<const bf16*>(group + kGroupValues)[column % 8 * 2 + column / 8]);
    return from_bf16(pack_bf16(static_cast<int8_t>(group[index_in_group(column, k)]) * scale, 0.0f));
  }

 private:
  // Two of a word's bytes, scaled. The conversion instruction is slow, so byte + 128 is put in the low bits of 2^23.
  static __device__ __forceinline__ uint32_t widen(uint32_t word, int first, float scale) {
    const auto at = [=](int byte) {
      return (__uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + byte)) - 8388736.0f) * scale;
    };
    return pack_bf16(at(first), at(first + 1));
  }
};

template <typename Weights>
__device__ __forceinline__ size_t panel_bytes(int depth) {
  return size_t(padded(depth) / kGroupDepth) * Weights::kGroupBytes;
}
