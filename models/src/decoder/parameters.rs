//! A model's weights, packed for a back end.

use candle_core::{DType, Tensor};
use rekindle_kernels::ops::QkNorm;
use rekindle_kernels::{Backend, Matrix, PackedWeight, Values};

use crate::error::{ModelError, Result};
use crate::model::Model;
use crate::weights::{Role, Spec, Stored};

pub(super) struct Parameters {
    pub embedding: PackedWeight,
    /// `None` where it is the embedding.
    head: Option<PackedWeight>,
    pub layers: Vec<Layer>,
    pub final_norm: Tensor,
    pub norm_epsilon: f32,
    pub rope_frequencies: Tensor,
    pub rope_magnitude: f32,
}

pub(super) struct Layer {
    pub attention_norm: Tensor,
    pub qkv: PackedWeight,
    pub qk_norm: Option<QkNorm>,
    pub output: PackedWeight,
    pub mlp_norm: Tensor,
    pub gate_up: PackedWeight,
    pub down: PackedWeight,
}

impl Parameters {
    /// A matrix exists twice while it is packed. The largest go first, so that their second copy takes memory that
    /// the layers will need anyway.
    pub fn load(model: &Model, backend: &Backend) -> Result<Self> {
        let config = &model.config;
        let loader = |layer| Loader { model, backend, layer };
        Ok(Self {
            embedding: loader(0).linear(Role::Embedding)?,
            head: (!config.tied_embeddings).then(|| loader(0).linear(Role::Head)).transpose()?,
            layers: (0..config.layers).map(|layer| loader(layer).layer()).collect::<Result<_>>()?,
            final_norm: loader(0).vector(Role::FinalNorm)?,
            norm_epsilon: config.norm_epsilon as f32,
            rope_frequencies: Tensor::new(config.rope.frequencies(config.head_dim), backend.device())?,
            rope_magnitude: config.rope.magnitude(),
        })
    }

    pub fn head(&self) -> &PackedWeight {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

struct Loader<'a> {
    model: &'a Model,
    backend: &'a Backend,
    layer: usize,
}

impl Loader<'_> {
    fn layer(&self) -> Result<Layer> {
        Ok(Layer {
            attention_norm: self.vector(Role::AttentionNorm)?,
            qkv: self.qkv()?,
            qk_norm: self.model.config.architecture.has_qk_norm().then(|| self.qk_norm()).transpose()?,
            output: self.linear(Role::Output)?,
            mlp_norm: self.vector(Role::MlpNorm)?,
            gate_up: self.gate_up()?,
            down: self.linear(Role::Down)?,
        })
    }

    fn qkv(&self) -> Result<PackedWeight> {
        let has_bias = self.model.config.architecture.has_qkv_bias();
        let mut parts = Vec::new();
        for (weight, bias) in
            [(Role::Query, Role::QueryBias), (Role::Key, Role::KeyBias), (Role::Value, Role::ValueBias)]
        {
            let bias = if has_bias { Some(self.read(bias)?.to_tensor()?.to_vec1::<f32>()?) } else { None };
            parts.push((self.weight(weight)?, bias));
        }
        let parts: Vec<_> = parts.iter().map(|(weight, bias)| matrix(weight, bias.as_deref())).collect();
        Ok(PackedWeight::new(self.backend, &parts)?)
    }

    fn qk_norm(&self) -> Result<QkNorm> {
        let eps = self.model.config.norm_epsilon as f32;
        Ok(QkNorm { query: self.vector(Role::QueryNorm)?, key: self.vector(Role::KeyNorm)?, eps })
    }

    fn gate_up(&self) -> Result<PackedWeight> {
        let (gate, up) = (self.weight(Role::Gate)?, self.weight(Role::Up)?);
        Ok(PackedWeight::gated(self.backend, matrix(&gate, None), matrix(&up, None))?)
    }

    fn linear(&self, role: Role) -> Result<PackedWeight> {
        Ok(PackedWeight::new(self.backend, &[matrix(&self.weight(role)?, None)])?)
    }

    fn vector(&self, role: Role) -> Result<Tensor> {
        Ok(self.read(role)?.to_tensor()?.to_device(self.backend.device())?)
    }

    /// Reads a matrix, provided that packing will keep it in the format that `--dtype` names.
    fn weight(&self, role: Role) -> Result<Stored> {
        let stored = self.read(role)?;
        let kept = if stored.dtype == DType::F16 && self.backend.device().is_cpu() { DType::F16 } else { DType::BF16 };
        match self.model.dtype {
            Some(asked) if asked != kept => Err(ModelError::unsupported(
                format!("running this model's {} weights as {} on this device", stored.dtype.as_str(), asked.as_str()),
                "use --dtype auto",
            )),
            _ => Ok(stored),
        }
    }

    fn read(&self, role: Role) -> Result<Stored> {
        self.model.weights.read(&self.model.config, &Spec::new(&self.model.config, role, self.layer))
    }
}

fn matrix<'a>(weight: &'a Stored, bias: Option<&'a [f32]>) -> Matrix<'a> {
    let values = match weight.dtype {
        DType::BF16 => Values::Bf16(&weight.bytes),
        DType::F16 => Values::F16(&weight.bytes),
        _ => Values::F32(&weight.bytes),
    };
    Matrix { rows: weight.shape[0], columns: weight.shape[1], values, bias }
}
