//! The forward pass of every supported architecture.

mod parameters;

use candle_core::{DType, Tensor};
use rekindle_kernels::{Backend, Batch, BatchLimits, Chunk, Heads, KvPool, ops};

use self::parameters::Parameters;
use crate::config::ModelConfig;
use crate::error::Result;
use crate::model::Model;

/// The most rows of logits that exist at once, however many a step asks for. One row can take 600 kB.
const HEAD_ROWS: usize = 64;

/// The most that one step may hold, which sizes the decoder's buffers.
#[derive(Debug, Clone, Copy)]
pub struct DecoderLimits {
    /// Tokens in a step.
    pub max_tokens: usize,
    /// Chunks in a step.
    pub max_seqs: usize,
    /// Positions in a sequence.
    pub max_len: usize,
    pub block_size: usize,
}

/// Asks what follows one of a step's tokens.
#[derive(Debug, Clone, Copy)]
pub struct Readout {
    /// The token's index among the step's chunks, laid end to end.
    pub row: usize,
    /// Asks for all the logits. Otherwise only the likeliest token leaves the device.
    pub logits: bool,
}

/// The answer to a [`Readout`].
#[derive(Debug, Clone, Copy)]
pub enum Prediction<'a> {
    /// The likeliest token, and the lowest id on a tie.
    Argmax(u32),
    /// One for each token of the vocabulary.
    Logits(&'a [f32]),
}

/// How much of the last layer a step needs. A chunk from the middle of a prompt predicts nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    KeysAndValues,
    Output,
}

/// A model's weights on a device, with the buffers for one step. All state between steps is in the [`KvPool`].
pub struct Decoder {
    backend: Backend,
    parameters: Parameters,
    buffers: Buffers,
    batch: Batch,
}

/// Each has a row for every token of the largest step, or for every row that the head takes at once.
struct Buffers {
    residual: Tensor,
    normed: Tensor,
    rotations: Tensor,
    qkv: Tensor,
    attended: Tensor,
    gated: Tensor,
    logits: Tensor,
    likeliest: Tensor,
}

impl Buffers {
    fn new(config: &ModelConfig, backend: &Backend, tokens: usize) -> Result<Self> {
        let zeros = |rows: usize, width: usize, dtype: DType| Tensor::zeros((rows, width), dtype, backend.device());
        let (matmul_input, head_rows) = (backend.activation_dtype(), tokens.min(HEAD_ROWS));
        Ok(Self {
            residual: zeros(tokens, config.hidden_size, DType::F32)?,
            normed: zeros(tokens, config.hidden_size, matmul_input)?,
            rotations: zeros(tokens, config.head_dim, DType::F32)?,
            qkv: zeros(tokens, (config.heads + 2 * config.kv_heads) * config.head_dim, DType::F32)?,
            attended: zeros(tokens, config.heads * config.head_dim, matmul_input)?,
            gated: zeros(tokens, config.intermediate_size, matmul_input)?,
            logits: zeros(head_rows, config.vocab_size, DType::F32)?,
            likeliest: zeros(head_rows, 1, DType::U32)?,
        })
    }
}

impl Decoder {
    /// Reads and packs the weights, and allocates everything that a step needs.
    pub fn load(model: &Model, backend: &Backend, limits: DecoderLimits) -> Result<Self> {
        let DecoderLimits { max_tokens, max_seqs, max_len, block_size } = limits;
        let heads = Heads { query: model.config.heads, kv: model.config.kv_heads, dim: model.config.head_dim };
        Ok(Self {
            backend: backend.clone(),
            parameters: Parameters::load(model, backend)?,
            buffers: Buffers::new(&model.config, backend, max_tokens)?,
            batch: Batch::new(backend, BatchLimits { max_tokens, max_seqs, max_len, block_size, heads })?,
        })
    }

    /// Computes one step: writes the chunks' keys and values to the pool, and hands `sink` the readouts' predictions
    /// in order, a group at a time and with the index of the group's first.
    pub fn run(
        &mut self,
        pool: &KvPool,
        chunks: &[Chunk],
        readouts: &[Readout],
        sink: &mut dyn FnMut(usize, &[Prediction<'_>]),
    ) -> Result<()> {
        self.batch.load(chunks)?;
        ops::embed(&self.batch, &self.buffers.residual, &self.parameters.embedding)?;
        if readouts.is_empty() {
            return Ok(self.forward(pool, Wanted::KeysAndValues)?);
        }
        self.batch.replay(pool, || self.forward(pool, Wanted::Output))?;
        for (group, readouts) in readouts.chunks(HEAD_ROWS).enumerate() {
            self.predict(readouts, |predictions| sink(group * HEAD_ROWS, predictions))?;
        }
        Ok(())
    }

    /// Takes the embeddings through every layer. It only queues ops, so that a GPU can replay it as a graph.
    fn forward(&self, pool: &KvPool, wanted: Wanted) -> rekindle_kernels::Result<()> {
        let Self { backend, parameters, batch, .. } = self;
        let Buffers { residual, normed, rotations, qkv, attended, gated, .. } = &self.buffers;
        let (rows, epsilon) = (batch.rows(), parameters.norm_epsilon);
        ops::rotations(batch, rotations, &parameters.rope_frequencies, parameters.rope_magnitude)?;
        for (index, layer) in parameters.layers.iter().enumerate() {
            ops::rms_norm(batch, normed, residual, &layer.attention_norm, epsilon)?;
            ops::matmul(backend, qkv, normed, &layer.qkv, rows)?;
            ops::rope_and_store(batch, qkv, rotations, layer.qk_norm.as_ref(), pool, index)?;
            if wanted == Wanted::KeysAndValues && index + 1 == parameters.layers.len() {
                break;
            }
            ops::attention(batch, attended, qkv, pool, index)?;
            ops::matmul_add(backend, residual, attended, &layer.output, rows)?;

            ops::rms_norm(batch, normed, residual, &layer.mlp_norm, epsilon)?;
            ops::matmul(backend, gated, normed, &layer.gate_up, rows)?;
            ops::matmul_add(backend, residual, gated, &layer.down, rows)?;
        }
        Ok(())
    }

    /// Runs the output head on at most [`HEAD_ROWS`] rows.
    fn predict(&mut self, readouts: &[Readout], sink: impl FnOnce(&[Prediction<'_>])) -> Result<()> {
        let Self { backend, parameters, batch, buffers: Buffers { residual, normed, logits, likeliest, .. } } = self;
        // The rows whose logits are wanted come first, so that they leave the device together.
        let (whole, best): (Vec<Readout>, Vec<_>) = readouts.iter().partition(|readout| readout.logits);
        batch.select(&whole.iter().chain(&best).map(|readout| readout.row).collect::<Vec<_>>())?;
        ops::rms_norm_selected(batch, normed, residual, &parameters.final_norm, parameters.norm_epsilon)?;
        ops::matmul(backend, logits, normed, parameters.head(), readouts.len())?;
        let mut ids = Vec::new();
        if !best.is_empty() {
            ops::argmax(backend, likeliest, logits, readouts.len())?;
            ids = ops::read_ids(backend, likeliest, readouts.len())?.split_off(whole.len());
        }
        let vocabulary = logits.dim(1)?;
        let hand_over = |values: &[f32]| {
            let mut rows = values.chunks(vocabulary).map(Prediction::Logits);
            let mut ids = ids.into_iter().map(Prediction::Argmax);
            let next = |readout: &Readout| if readout.logits { rows.next() } else { ids.next() };
            sink(&readouts.iter().filter_map(next).collect::<Vec<_>>());
        };
        match whole.len() {
            0 => hand_over(&[]),
            rows => ops::read_logits(backend, logits, rows, hand_over)?,
        }
        Ok(())
    }
}
