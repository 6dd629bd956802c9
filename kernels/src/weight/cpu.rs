//! The CPU's layout: panels of 16 outputs, `[panel][input][16]`.
//!
//! Panels come in pairs, and inputs in sixteens, both padded with zeros. A gated weight's pair is 16 outputs of the gate and the same 16 of the layer
//! that it gates.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::{Matrix, Quantization, RUN, Values, quantize};
use crate::Result;
use crate::cpu::{Bf16Group, Cpu, F16Group, Group, LANES, Region, Simd, vectorized};

#[derive(Clone, Copy)]
pub enum PanelFormat {
    /// 16 of [`Bf16Group`] for each 16 inputs.
    Bf16,
    /// 16 of [`F16Group`] for each 16 inputs.
    F16,
    /// An [`Int8Run`] for each 32 inputs.
    Int8,
}

/// 32 inputs of a panel's 16 outputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Run {
    /// `[pair of inputs][output][2]`, since processors multiply and add two neighbouring integers in one step.
    pub integers: [[[i8; 2]; LANES]; RUN / 2],
    pub scales: Bf16Group,
}

pub struct Panels {
    pub format: PanelFormat,
    pub pairs: usize,
    /// One entry for each panel, or none at all.
    pub bias: Vec<[f32; LANES]>,
    /// The items in a panel.
    len: usize,
    memory: Region,
}

impl Panels {
    pub(super) fn pack(cpu: &Cpu, parts: &[Matrix], gated: bool, quantization: Option<Quantization>) -> Result<Self> {
        let (source, inputs) = (Source { cpu, parts, gated }, parts[0].columns);
        match quantization {
            Some(Quantization::Int8) => source.pack(PanelFormat::Int8, inputs.div_ceil(RUN), fill_runs),
            None if parts.iter().all(|part| matches!(part.values, Values::F16(_))) => {
                source.pack(PanelFormat::F16, inputs.div_ceil(LANES), fill_groups::<F16Group>)
            }
            None => source.pack(PanelFormat::Bf16, inputs.div_ceil(LANES), fill_groups::<Bf16Group>),
        }
    }

    /// One panel, where `T` is the type that `format` names.
    #[inline(always)]
    pub fn panel<T: Pod>(&self, index: usize) -> &[T] {
        &self.memory.items()[index * self.len..][..self.len]
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.items::<u8>().len()
    }
}

/// The matrices, seen panel by panel.
struct Source<'a> {
    cpu: &'a Cpu,
    parts: &'a [Matrix<'a>],
    gated: bool,
}

impl Source<'_> {
    /// `fill` turns 16 rows, one after another, into a panel of `len` items.
    fn pack<T: Pod + Send>(&self, format: PanelFormat, len: usize, fill: fn(&Cpu, &[f32], &mut [T])) -> Result<Panels> {
        let pairs = self.parts.iter().map(|part| part.rows).sum::<usize>().div_ceil(2 * LANES);
        let mut memory = self.cpu.weights.allocate(2 * pairs * len * size_of::<T>())?;
        self.cpu.threads.for_each_chunk(memory.items_mut(), len, |panel, out| fill(self.cpu, &self.read(panel), out));
        Ok(Panels { format, pairs, bias: self.bias(2 * pairs), len, memory })
    }

    /// The matrix and the row behind a lane, unless it is padding.
    fn locate(&self, panel: usize, lane: usize) -> Option<(&Matrix<'_>, usize)> {
        match self.gated {
            true => Matrix::locate(&self.parts[panel % 2..][..1], panel / 2 * LANES + lane),
            false => Matrix::locate(self.parts, panel * LANES + lane),
        }
    }

    fn bias(&self, panels: usize) -> Vec<[f32; LANES]> {
        if self.parts.iter().all(|part| part.bias.is_none()) {
            return Vec::new();
        }
        let bias = |panel, lane| self.locate(panel, lane).and_then(|(part, row)| Some(part.bias?[row]));
        (0..panels).map(|panel| from_fn(|lane| bias(panel, lane).unwrap_or(0.0))).collect()
    }

    fn read(&self, panel: usize) -> Vec<f32> {
        let inputs = self.parts[0].columns;
        let mut rows = vec![0.0; LANES * inputs];
        for (lane, out) in rows.chunks_mut(inputs).enumerate() {
            if let Some((part, row)) = self.locate(panel, lane) {
                part.read_row(row, out);
            }
        }
        rows
    }
}

fn fill_groups<G: Group>(cpu: &Cpu, rows: &[f32], panel: &mut [[G; LANES]]) {
    let inputs = rows.len() / LANES;
    vectorized!(cpu.isa, |s| {
        for (k, group) in panel.as_flattened_mut()[..inputs].iter_mut().enumerate() {
            *group = G::narrow(s, s.load(&from_fn(|lane| rows[lane * inputs + k])));
        }
    })
}

fn fill_runs(cpu: &Cpu, rows: &[f32], panel: &mut [Int8Run]) {
    for (index, run) in panel.iter_mut().enumerate() {
        let mut scales = [0.0; LANES];
        for (lane, row) in rows.chunks(rows.len() / LANES).enumerate() {
            let (integers, scale) = quantize(&row[index * RUN..row.len().min((index + 1) * RUN)]);
            for (outputs, &pair) in run.integers.iter_mut().zip(integers.as_chunks().0) {
                outputs[lane] = pair;
            }
            scales[lane] = scale;
        }
        run.scales = vectorized!(cpu.isa, |s| Bf16Group::narrow(s, s.load(&scales)));
    }
}
