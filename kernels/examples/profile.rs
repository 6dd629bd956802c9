//! Times each op of a forward pass with random weights, to show where a step goes.
//!
//! `cargo run --release -p rekindle-kernels --example profile -- smollm2 1x1@0 32x1@100 1x512@3584`
//!
//! The first argument is `smollm2` or `qwen3-0.6b`, and `int8` may follow. Each of the others is a step: sequences x new tokens @ depth.

use std::error::Error;
use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};
use rekindle_kernels::{Backend, BackendOptions, Batch, BatchLimits, Chunk, Heads, KvLayout, KvPool};
use rekindle_kernels::{Matrix, PackedWeight, Values, ceilings, ops};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BLOCK_SIZE: usize = 32;
const OPS: [&str; 8] = ["norm", "qkv", "rope", "attention", "output", "gate", "down", "head"];

#[derive(Clone, Copy)]
struct Shape {
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    vocabulary: usize,
}

const SMOLLM2: Shape =
    Shape { layers: 30, hidden: 576, intermediate: 1536, heads: 9, kv_heads: 3, head_dim: 64, vocabulary: 49_152 };
const QWEN3: Shape =
    Shape { layers: 28, hidden: 1024, intermediate: 3072, heads: 16, kv_heads: 8, head_dim: 128, vocabulary: 151_936 };

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).peekable();
    let shape = match arguments.next().as_deref() {
        Some("smollm2") => SMOLLM2,
        Some("qwen3-0.6b") => QWEN3,
        _ => return Err("name a shape, smollm2 or qwen3-0.6b, and then steps such as 1x512@0".into()),
    };
    let quantization = arguments.next_if_eq("int8").map(|name| name.parse()).transpose()?;
    let backend = Backend::new(&BackendOptions { quantization, ..BackendOptions::default() })?;
    let limits = ceilings(&backend)?;
    println!("{:.1} GB/s, {:.0} GFLOP/s", limits.memory_bytes_per_s / 1e9, limits.flops_per_s / 1e9);
    let model = Model::new(backend, shape)?;

    println!("{:>12}{:>10}{:>10}{}", "step", "tokens/s", "ms", OPS.map(|op| format!("{op:>10}")).concat());
    for step in arguments {
        let numbers: Vec<usize> = step.split(['x', '@']).map(str::parse).collect::<std::result::Result<_, _>>()?;
        let [sequences @ (1..), tokens @ (1..), depth] = numbers[..] else {
            return Err(format!("{step} is not a step such as 1x512@0").into());
        };
        let times = model.profile(sequences, tokens, depth)?.map(|time| time.as_secs_f64() * 1e3);
        let total: f64 = times.iter().sum();
        let rate = (sequences * tokens) as f64 / total * 1e3;
        println!("{step:>12}{rate:>10.1}{total:>10.2}{}", times.map(|time| format!("{time:>10.2}")).concat());
    }
    Ok(())
}

struct Model {
    backend: Backend,
    shape: Shape,
    /// Each layer's qkv, output, gate and down projections.
    layers: Vec<[PackedWeight; 4]>,
    head: PackedWeight,
}

impl Model {
    fn new(backend: Backend, shape: Shape) -> Result<Self> {
        let Shape { hidden, intermediate, heads, kv_heads, head_dim, .. } = shape;
        let noise: Vec<f32> = (0..1 << 14).map(|i| (i as f32).powi(2).sin() * 0.03).collect();
        let fill = |row: usize, out: &mut [f32]| out.copy_from_slice(&noise[row * 37 % 9973..][..out.len()]);
        let matrix = |rows, columns| Matrix { rows, columns, values: Values::Rows(&fill), bias: None };
        let linear = |rows, columns| PackedWeight::new(&backend, &[matrix(rows, columns)]);
        let layer = |_| {
            Ok([
                linear((heads + 2 * kv_heads) * head_dim, hidden)?,
                linear(hidden, heads * head_dim)?,
                PackedWeight::gated(&backend, matrix(intermediate, hidden), matrix(intermediate, hidden))?,
                linear(hidden, intermediate)?,
            ])
        };
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        let head = linear(shape.vocabulary, hidden)?;
        Ok(Self { backend, shape, layers, head })
    }

    /// The time of each op, in the median of the steps that fit in a second.
    fn profile(&self, sequences: usize, tokens: usize, depth: usize) -> Result<[Duration; OPS.len()]> {
        let Shape { layers, kv_heads, head_dim, .. } = self.shape;
        let dtype = self.backend.kv_dtype(None)?;
        let layout = KvLayout { layers, kv_heads, head_dim, block_size: BLOCK_SIZE, dtype };
        let table_len = (depth + tokens).div_ceil(BLOCK_SIZE);
        let blocks: Vec<u32> = (0..(sequences * table_len) as u32).collect();
        let mut pool = KvPool::new(&self.backend, layout, blocks.len(), 0)?;
        for &block in &blocks {
            pool.write_block(block, &vec![0x30; layout.block_bytes()])?;
        }

        let ids: Vec<u32> = (0..tokens as u32).collect();
        let chunks: Vec<_> =
            blocks.chunks(table_len).map(|blocks| Chunk { tokens: &ids, start: depth, blocks }).collect();
        let (max_tokens, max_len) = (sequences * tokens, depth + tokens);
        let heads = Heads { query: self.shape.heads, kv: kv_heads, dim: head_dim };
        let limits = BatchLimits { max_tokens, max_seqs: sequences, max_len, block_size: BLOCK_SIZE, heads };
        let mut batch = Batch::new(&self.backend, limits)?;
        batch.load(&chunks)?;
        batch.select(&(1..=sequences).map(|sequence| sequence * tokens - 1).collect::<Vec<_>>())?;

        let (start, mut steps) = (Instant::now(), Vec::new());
        while start.elapsed() < Duration::from_secs(1) {
            steps.push(self.step(&batch, &pool)?);
        }
        steps.sort_by_key(|times| times.iter().sum::<Duration>());
        Ok(steps[(steps.len() - 1) / 2])
    }

    fn step(&self, batch: &Batch, pool: &KvPool) -> Result<[Duration; OPS.len()]> {
        let Shape { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, .. } = self.shape;
        let (backend, device, rows) = (&self.backend, self.backend.device(), batch.rows());
        let floats = |rows: usize, width: usize| Tensor::ones((rows, width), DType::F32, device);
        let activations = |width: usize| Tensor::ones((rows, width), backend.activation_dtype(), device);
        let (x, qkv) = (floats(rows, hidden)?, floats(rows, (heads + 2 * kv_heads) * head_dim)?);
        let (normed, mixed, gated) = (activations(hidden)?, activations(heads * head_dim)?, activations(intermediate)?);
        let (rotations, logits) = (floats(rows, head_dim)?, floats(batch.selected(), vocabulary)?);
        let gain = Tensor::ones(hidden, DType::F32, device)?;
        ops::embed(batch, &x, &self.head)?;

        let (mut times, mut last) = ([Duration::ZERO; OPS.len()], Instant::now());
        let mut lap = |op: usize, done: rekindle_kernels::Result<()>| -> Result<()> {
            done?;
            device.synchronize()?;
            let now = Instant::now();
            times[op] += now - std::mem::replace(&mut last, now);
            Ok(())
        };
        for (layer, [to_qkv, output, gate, down]) in self.layers.iter().enumerate() {
            lap(0, ops::rms_norm(batch, &normed, &x, &gain, 1e-6))?;
            lap(1, ops::matmul(backend, &qkv, &normed, to_qkv, rows))?;
            lap(2, ops::rope_and_store(batch, &qkv, &rotations, None, pool, layer))?;
            lap(3, ops::attention(batch, &mixed, &qkv, pool, layer))?;
            lap(4, ops::matmul_add(backend, &x, &mixed, output, rows))?;
            lap(0, ops::rms_norm(batch, &normed, &x, &gain, 1e-6))?;
            lap(5, ops::matmul(backend, &gated, &normed, gate, rows))?;
            lap(6, ops::matmul_add(backend, &x, &gated, down, rows))?;
        }
        lap(0, ops::rms_norm_selected(batch, &normed, &x, &gain, 1e-6))?;
        lap(7, ops::matmul(backend, &logits, &normed, &self.head, batch.selected()))?;
        Ok(times)
    }
}
