// The operations of a whole warp. The layouts are those of the PTX manual, under "Warp-level matrix load instruction:
// ldmatrix" and "Matrix Fragments for mma.m16n8k16 with floating point type".
#include <bit>
#include <cmath>

#include "thread.h"

namespace emulator {
namespace {

uint32_t half_of(uint32_t pair, int half) { return (pair >> (16 * half)) & 0xffff; }

double bf16_of(uint32_t pair, int half) { return std::bit_cast<float>(half_of(pair, half) << 16); }

uint32_t round_toward_zero(double exact) {
  const float nearest = static_cast<float>(exact);
  return std::bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(exact));
}

}  // namespace

void shuffle(Exchange& warp) {
  for (int lane = 0; lane < 32; lane++) warp.out[lane][0] = warp.in[warp.in[lane][1]][0];
}

void load_matrices(Exchange& warp) {
  for (int lane = 0; lane < 32; lane++) {
    for (int matrix = 0; matrix < 4; matrix++) warp.out[lane][matrix] = warp.in[8 * matrix + lane / 4][lane % 4];
  }
}

void load_matrices_transposed(Exchange& warp) {
  for (int lane = 0; lane < 32; lane++) {
    const int column = lane / 4;
    for (int matrix = 0; matrix < 4; matrix++) {
      const auto at = [&](int row) { return half_of(warp.in[8 * matrix + row][column / 2], column % 2); };
      warp.out[lane][matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
  }
}

// Tensor cores add the 16 products and the accumulator in one wide sum, and truncate it. A chain of f32 additions
// would hide a kernel that groups k differently from another; this shows it, though it is not NVIDIA's exact rounding.
void multiply_accumulate(Exchange& warp) {
  double a[16][16], b[16][8], c[16][8];
  for (int lane = 0; lane < 32; lane++) {
    const uint32_t* in = warp.in[lane];
    const int group = lane / 4;
    for (int half = 0; half < 2; half++) {
      const int column = lane % 4 * 2 + half;
      for (int i = 0; i < 4; i++) a[group + i % 2 * 8][column + i / 2 * 8] = bf16_of(in[i], half);
      for (int i = 0; i < 2; i++) b[column + i * 8][group] = bf16_of(in[4 + i], half);
      for (int i = 0; i < 2; i++) c[group + i * 8][column] = std::bit_cast<float>(in[6 + 2 * i + half]);
    }
  }
  uint32_t result[16][8];
  for (int row = 0; row < 16; row++) {
    for (int column = 0; column < 8; column++) {
      double sum = c[row][column];
      for (int k = 0; k < 16; k++) sum += a[row][k] * b[k][column];
      result[row][column] = round_toward_zero(sum);
    }
  }
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4; i++) warp.out[lane][i] = result[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace emulator
