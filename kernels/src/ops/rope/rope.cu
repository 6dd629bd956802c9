// Rotary embeddings, fused with the norm of queries and keys and with the write to the KV pool.
#include "batch/batch.cuh"
#include "kv/pool.cuh"

struct RotationsArgs {
  const Batch* batch;
  const float* frequencies;
  float* out;  // [token][cosines, sines]
  float factor;
};

// A block takes a token, and a thread a frequency.
KERNEL(rotations, 64, RotationsArgs) {
  const float angle = float(args.batch->tokens()[blockIdx.x].position) * args.frequencies[threadIdx.x];
  float* out = args.out + size_t{blockIdx.x} * 2 * blockDim.x + threadIdx.x;
  out[0] = cosf(angle) * args.factor;
  out[blockDim.x] = sinf(angle) * args.factor;
}

struct RopeArgs {
  const Batch* batch;
  KvLayer kv;
  float* qkv;  // [token][query heads, then key and value heads][dimension]
  const float* rotations;
  const float* query_norm;  // Both null if the model has none.
  const float* key_norm;
  uint32_t heads;
  uint32_t head_dim;  // 64 or 128.
  float epsilon;
};

namespace rope {

constexpr int kWarps = 4;

// Two neighbouring dimensions of a head's first half, and their partners in the second.
struct Slice {
  float2 low, high;
};

__device__ __forceinline__ Slice load(const float* head, int dimension, int half) {
  return {*reinterpret_cast<const float2*>(head + dimension),
          *reinterpret_cast<const float2*>(head + half + dimension)};
}

__device__ __forceinline__ float squares(Slice x) {
  return fmaf(x.high.y, x.high.y, fmaf(x.high.x, x.high.x, fmaf(x.low.y, x.low.y, x.low.x * x.low.x)));
}

__device__ __forceinline__ Slice scaled(Slice x, float scale, Slice weight) {
  return {{x.low.x * scale * weight.low.x, x.low.y * scale * weight.low.y},
          {x.high.x * scale * weight.high.x, x.high.y * scale * weight.high.y}};
}

__device__ __forceinline__ Slice rotated(Slice x, float2 cos, float2 sin) {
  return {{fmaf(x.low.x, cos.x, -x.high.x * sin.x), fmaf(x.low.y, cos.y, -x.high.y * sin.y)},
          {fmaf(x.high.x, cos.x, x.low.x * sin.x), fmaf(x.high.y, cos.y, x.low.y * sin.y)}};
}

// Saturates, and so never gives infinity or NaN: an earlier token multiplies a later one's value by 0.
__device__ __forceinline__ uint32_t pack_finite(float2 pair) {
  constexpr float kLargest = 3.3895313892515355e38f;
  const auto finite = [](float x) { return fminf(fmaxf(x, -kLargest), kLargest); };
  return pack_bf16(finite(pair.x), finite(pair.y));
}

}  // namespace rope

// The grid is [token][four heads], and a warp takes a head. Queries are rotated in place.
KERNEL(rope_and_store, rope::kWarps* kLanes, RopeArgs) {
  using namespace rope;
  const Token token = args.batch->tokens()[blockIdx.x];
  const uint32_t head = blockIdx.y * kWarps + warp();
  const uint32_t first_value = args.heads + args.kv.kv_heads, all_heads = first_value + args.kv.kv_heads;
  if (head >= all_heads || token.block == kNone) return;
  const bool is_query = head < args.heads, is_value = head >= first_value;

  // A head of 64 needs only 16 lanes. The others add zeros to the norm, and then drop out.
  const int half = args.head_dim / 2, dimension = 2 * lane() % half;
  const bool is_spare = 2 * lane() >= half;
  float* row = args.qkv + (size_t{blockIdx.x} * all_heads + head) * args.head_dim;
  Slice x = is_spare ? Slice{} : load(row, dimension, half);

  if (const float* norm = is_query ? args.query_norm : args.key_norm; norm && !is_value) {
    x = scaled(x, inverse_rms(sum_lanes<kLanes>(squares(x)), args.head_dim, args.epsilon), load(norm, dimension, half));
  }
  if (is_spare) return;
  if (!is_value) {
    const Slice rotation = load(args.rotations + size_t{blockIdx.x} * args.head_dim, dimension, half);
    x = rotated(x, rotation.low, rotation.high);
  }

  if (is_query) {
    *reinterpret_cast<float2*>(row + dimension) = x.low;
    *reinterpret_cast<float2*>(row + half + dimension) = x.high;
  } else {
    const uint32_t kv_head = head - (is_value ? first_value : args.heads);
    bf16* slot = args.kv.slot(token.block, kv_head, is_value, token.position, args.head_dim);
    *reinterpret_cast<uint32_t*>(slot + dimension) = pack_finite(x.low);
    *reinterpret_cast<uint32_t*>(slot + half + dimension) = pack_finite(x.high);
  }
}
