//! The CPU's layout: panels of 16 outputs, `[panel][input][16]`.
//!
//! Panels come in pairs, padded with zeros. A gated weight's pair is 16 outputs of the gate and the same 16 of the layer
//! that it gates.

use super::{Matrix, Values};
use crate::Result;
use crate::cpu::{Bf16Group, Cpu, F16Group, Group, LANES, Mapping, Simd, vectorized};

#[derive(Clone, Copy)]
pub enum PanelFormat {
    Bf16,
    F16,
}

pub struct Panels {
    pub format: PanelFormat,
    pub pairs: usize,
    /// One entry for each panel, or none at all.
    pub bias: Vec<[f32; LANES]>,
    inputs: usize,
    memory: Mapping,
}

impl Panels {
    pub(super) fn pack(cpu: &Cpu, parts: &[Matrix], gated: bool) -> Result<Self> {
        let source = Source { parts, gated };
        let (pairs, inputs) = (source.pairs(), parts[0].columns);
        let all_f16 = parts.iter().all(|part| matches!(part.values, Values::F16(_)));
        let format = if all_f16 { PanelFormat::F16 } else { PanelFormat::Bf16 };
        let mut memory = Mapping::new("the model's weights", 2 * pairs * inputs, size_of::<Bf16Group>())?;
        match format {
            PanelFormat::Bf16 => source.fill::<Bf16Group>(cpu, memory.all_mut()),
            PanelFormat::F16 => source.fill::<F16Group>(cpu, memory.all_mut()),
        }
        Ok(Self { format, pairs, bias: source.bias(), inputs, memory })
    }

    /// One panel, where `G` is the type that `format` names.
    #[inline(always)]
    pub fn panel<G: Group>(&self, index: usize) -> &[G] {
        // SAFETY: nothing writes to the memory once it is packed.
        unsafe { self.memory.part(index * self.inputs, self.inputs) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.bytes()
    }
}

/// The matrices, seen panel by panel.
struct Source<'a> {
    parts: &'a [Matrix<'a>],
    gated: bool,
}

impl Source<'_> {
    fn pairs(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum::<usize>().div_ceil(2 * LANES)
    }

    /// The matrix and the row behind a lane, unless it is padding.
    fn locate(&self, panel: usize, lane: usize) -> Option<(&Matrix<'_>, usize)> {
        match self.gated {
            true => Matrix::locate(&self.parts[panel % 2..][..1], panel / 2 * LANES + lane),
            false => Matrix::locate(self.parts, panel * LANES + lane),
        }
    }

    fn bias(&self) -> Vec<[f32; LANES]> {
        if self.parts.iter().all(|part| part.bias.is_none()) {
            return Vec::new();
        }
        let bias = |panel, lane| self.locate(panel, lane).and_then(|(part, row)| Some(part.bias?[row]));
        (0..2 * self.pairs()).map(|panel| std::array::from_fn(|lane| bias(panel, lane).unwrap_or(0.0))).collect()
    }

    /// A panel's 16 rows, one after another.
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

    fn fill<G: Group>(&self, cpu: &Cpu, groups: &mut [G]) {
        let inputs = self.parts[0].columns;
        cpu.threads.for_each_chunk(groups, inputs, |panel, groups| {
            let rows = self.read(panel);
            vectorized!(cpu.isa, |s| {
                for (k, group) in groups.iter_mut().enumerate() {
                    *group = G::narrow(s, s.load(&std::array::from_fn(|lane| rows[lane * inputs + k])));
                }
            })
        });
    }
}
