// out = x W^T, with bf16 operands and f32 sums.
//
// Every output is one chain of `mma` over k, 16 inputs at a time, from k = 0. There is no split over k: small batches
// get their bandwidth from narrow tiles and deep pipelines instead. A tile's shape therefore decides only which warp
// runs a chain, and matmul/cuda.rs may pick any.
#include "weight/weight.cuh"

enum class Epilogue : uint32_t {
  kStore,  // f32
  kAdd,    // f32, added to what is there
  kGate,   // bf16. A panel is 8 gate outputs and their 8 up outputs, and gives silu(gate) * up.
};

struct MatmulArgs {
  const bf16* x;  // [rows][depth]
  const uint8_t* weight;
  const float* bias;  // One for each packed output, or null.
  void* out;          // [rows][columns]
  int rows, columns;
  int depth;  // A multiple of 8.
  Epilogue epilogue;
};

namespace matmul {

// A block computes kRows x kColumns outputs, its warps in a grid of kWarpsDown x kWarpsAcross. Shared memory is a
// ring of kStages stages, each with kDepth inputs of x's rows and then of the weight's panels.
template <typename Weights, int kRows, int kColumns, int kDepth, int kStages, int kWarpsDown, int kWarpsAcross>
class Block {
 public:
  static __device__ __forceinline__ void run(const MatmulArgs& args) {
    const Block block(args);
    Sums sums = {};
    block.multiply(sums);
    block.store(sums);
  }

 private:
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kLanes;
  static constexpr int kSteps = kDepth / 16;
  static constexpr int kRowChunks = kDepth / kChunkValues;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kDepth / kGroupDepth * Weights::kGroupBytes;
  static constexpr int kInputBytes = kRows * kDepth * sizeof(bf16);
  static constexpr int kStageBytes = kInputBytes + kPanels * kPanelBytes;
  // A warp's share. A tile of 8 rows fills the 16 of `mma` by reading each twice.
  static constexpr int kWarpBands = (kRows / kWarpsDown + 15) / 16;
  static constexpr int kWarpPanels = kPanels / kWarpsAcross;
  static_assert(kDepthUnit % kDepth == 0 && kDepth % kGroupDepth == 0 && kStages >= 3);

  using Sums = float[kWarpBands][kWarpPanels][2][4];

  struct Operands {
    uint32_t x[kWarpBands][4];
    uint4 weight[kWarpPanels];
  };

  const MatmulArgs& args_;
  int first_row_, first_panel_;
  int warp_row_, warp_panel_;  // Within the tile.

  // Blocks that run together take a few rows of tiles, column by column, so that both operands stay in L2.
  __device__ __forceinline__ explicit Block(const MatmulArgs& args) : args_(args) {
    constexpr int kRowsOfTiles = 8;
    const int tiles_down = (args.rows + kRows - 1) / kRows;
    const int tiles_at_once = kRowsOfTiles * (gridDim.x / tiles_down);
    const int top = blockIdx.x / tiles_at_once * kRowsOfTiles, index = blockIdx.x % tiles_at_once;
    const int height = min(tiles_down - top, int{kRowsOfTiles});
    first_row_ = (top + index % height) * kRows;
    first_panel_ = index / height * kPanels;
    warp_row_ = warp() / kWarpsAcross % kWarpsDown * kWarpBands * 16;
    warp_panel_ = warp() % kWarpsAcross * kWarpPanels;
  }

  __device__ __forceinline__ void copy_inputs(uint8_t* stage, int k) const {
    constexpr int kRowsAtOnce = kThreads / kRowChunks;
    static_assert(kThreads % kRowChunks == 0 && kRows % kRowsAtOnce == 0);
    const int chunk = threadIdx.x % kRowChunks;
    const int column = k + chunk * kChunkValues;
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsAtOnce; pass++) {
      const int row = pass * kRowsAtOnce + threadIdx.x / kRowChunks % kRowsAtOnce;
      copy_async(stage + swizzled<kRowChunks>(row, chunk), args_.x + size_t(first_row_ + row) * args_.depth + column,
                 first_row_ + row < args_.rows && column < args_.depth);
    }
  }

  // The weight is padded to whole tiles, so there are no bounds to mind.
  __device__ __forceinline__ void copy_weights(uint8_t* stage, int k) const {
    constexpr int kPanelChunks = kPanelBytes / kChunkBytes;
    const size_t stride = panel_bytes<Weights>(args_.depth);
    const uint8_t* source = args_.weight + first_panel_ * stride + k / kDepth * kPanelBytes;
#pragma unroll
    for (int first = 0; first < kPanels * kPanelChunks; first += kThreads) {
      const unsigned index = first + threadIdx.x % kThreads;
      if (index >= kPanels * kPanelChunks) break;
      copy_async(stage + kInputBytes + index * kChunkBytes,
                 source + index / kPanelChunks * stride + index % kPanelChunks * kChunkBytes);
    }
  }

  // Commits a group even past the last input, so that the count of pending groups always means the same.
  __device__ __forceinline__ void copy_stage(int slot, int k) const {
    if (k < padded(args_.depth)) {
      copy_inputs(shared_memory() + slot * kStageBytes, k);
      copy_weights(shared_memory() + slot * kStageBytes, k);
    }
    commit_copies();
  }

  __device__ __forceinline__ void load(Operands& operands, int slot, int step) const {
    const uint8_t* stage = shared_memory() + slot * kStageBytes;
#pragma unroll
    for (int band = 0; band < kWarpBands; band++) {
      const int row = warp_row_ + band * 16 + lane() % (kRows < 16 ? kRows : 16);
      load_matrices(operands.x[band], stage + swizzled<kRowChunks>(row, step * 2 + lane() / 16));
    }
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; panel++) {
      const uint8_t* groups = stage + kInputBytes + (warp_panel_ + panel) * kPanelBytes;
      operands.weight[panel] = Weights::operands(groups + step / 2 * Weights::kGroupBytes, step % 2);
    }
  }

  static __device__ __forceinline__ void accumulate(Sums& sums, const Operands& operands) {
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; panel++) {
      const uint4 weight = operands.weight[panel];
#pragma unroll
      for (int band = 0; band < kWarpBands; band++) {
        mma(sums[band][panel][0], operands.x[band], weight.x, weight.y);
        mma(sums[band][panel][1], operands.x[band], weight.z, weight.w);
      }
    }
  }

  // Past this the oldest stage in flight is whole, and every warp has loaded all its operands of the one before.
  static __device__ __forceinline__ void await_stage() {
    wait_for_copies<kStages - 2>();
    __syncthreads();
  }

  // Operands are loaded one step ahead of their use, across stages too. Those after the last step are never used.
  __device__ __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
    for (int slot = 0; slot < kStages - 1; slot++) copy_stage(slot, slot * kDepth);
    await_stage();
    Operands operands[2];
    load(operands[0], 0, 0);

    int slot = 0, free_slot = kStages - 1;
#pragma unroll 1
    for (int k = 0; k < padded(args_.depth); k += kDepth) {
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        if (step == kSteps - 1) {
          await_stage();
          free_slot = slot;
          slot = slot + 1 == kStages ? 0 : slot + 1;
        }
        load(operands[(step + 1) % 2], slot, (step + 1) % kSteps);
        accumulate(sums, operands[step % 2]);
        if (step == 0) copy_stage(free_slot, k + (kStages - 1) * kDepth);
      }
    }
  }

  __device__ __forceinline__ void store_pair(int row, int column, float2 pair) const {
    float* out = static_cast<float*>(args_.out) + size_t(row) * args_.columns + column;
    if (column < args_.columns) out[0] = pair.x;
    if (column + 1 < args_.columns) out[1] = pair.y;
  }

  __device__ __forceinline__ float2 load_pair(int row, int column) const {
    const float* out = static_cast<const float*>(args_.out) + size_t(row) * args_.columns + column;
    return {column < args_.columns ? out[0] : 0.0f, column + 1 < args_.columns ? out[1] : 0.0f};
  }

  __device__ __forceinline__ void store_gated(int row, int column, float2 gate, float2 up) const {
    if (column >= args_.columns) return;
    const auto silu = [](float x) { return x * reciprocal(1.0f + power_of_two(-kLog2E * x)); };
    bf16* out = static_cast<bf16*>(args_.out) + size_t(row) * args_.columns + column;
    *reinterpret_cast<uint32_t*>(out) = pack_bf16(silu(gate.x) * up.x, silu(gate.y) * up.y);
  }

  static __device__ __forceinline__ float2 add(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

  // A lane has two columns of each 8. All of a row's loads come before its stores, so that they overlap.
  __device__ __forceinline__ void store_row(int row, float2 (&pairs)[2 * kWarpPanels]) const {
    const int panel = first_panel_ + warp_panel_;
    const int column = panel * kPanelColumns + fragment_column();
#pragma unroll
    for (int i = 0; i < 2 * kWarpPanels; i++) {
      if (args_.bias) pairs[i] = add(pairs[i], *reinterpret_cast<const float2*>(args_.bias + column + 8 * i));
      if (args_.epilogue == Epilogue::kAdd) pairs[i] = add(pairs[i], load_pair(row, column + 8 * i));
    }
#pragma unroll
    for (int i = 0; i < kWarpPanels; i++) {
      if (args_.epilogue == Epilogue::kGate) {
        store_gated(row, (panel + i) * 8 + fragment_column(), pairs[2 * i], pairs[2 * i + 1]);
      } else {
        store_pair(row, column + 16 * i, pairs[2 * i]);
        store_pair(row, column + 16 * i + 8, pairs[2 * i + 1]);
      }
    }
  }

  __device__ __forceinline__ void store(const Sums& sums) const {
#pragma unroll
    for (int band = 0; band < kWarpBands; band++) {
#pragma unroll
      for (int half = 0; half < (kRows < 16 ? 1 : 2); half++) {
        const int row = first_row_ + warp_row_ + band * 16 + half * 8 + fragment_row();
        float2 pairs[2 * kWarpPanels];
#pragma unroll
        for (int i = 0; i < 2 * kWarpPanels; i++) {
          pairs[i] = {sums[band][i / 2][i % 2][2 * half], sums[band][i / 2][i % 2][2 * half + 1]};
        }
        if (row < args_.rows) store_row(row, pairs);
      }
    }
  }
};

}  // namespace matmul

#define MATMUL_KERNELS(rows, columns, depth, stages, down, across)                     \
  KERNEL(matmul_bf16_##rows##x##columns, (down) * (across) * kLanes, MatmulArgs) {     \
    matmul::Block<Bf16Weights, rows, columns, depth, stages, down, across>::run(args); \
  }                                                                                    \
  KERNEL(matmul_int8_##rows##x##columns, (down) * (across) * kLanes, MatmulArgs) {     \
    matmul::Block<Int8Weights, rows, columns, depth, stages, down, across>::run(args); \
  }

// matmul/cuda.rs has the same table.
MATMUL_KERNELS(8, 16, 128, 5, 1, 1)
MATMUL_KERNELS(16, 32, 128, 4, 1, 2)
MATMUL_KERNELS(32, 32, 64, 4, 2, 2)
MATMUL_KERNELS(64, 64, 64, 3, 2, 2)
MATMUL_KERNELS(128, 128, 32, 3, 2, 2)
MATMUL_KERNELS(128, 256, 32, 4, 2, 4)
