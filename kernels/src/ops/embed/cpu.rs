//! An embedding is one lane of a panel.

use super::Embed;
use crate::cpu::{Bf16Group, F16Group, Group, LANES, Simd, vectorized};
use crate::weight::{PanelFormat, Panels};

pub fn run(op: &Embed, panels: &Panels, out: &mut [f32]) {
    let cpu = op.batch.backend().cpu();
    cpu.for_each_row(out, op.table.inputs(), |row, out| {
        let token = op.batch.tokens[row] as usize;
        vectorized!(cpu.isa, |s| match panels.format {
            PanelFormat::Bf16 => gather::<_, Bf16Group>(s, panels, token, out),
            PanelFormat::F16 => gather::<_, F16Group>(s, panels, token, out),
        })
    });
}

#[inline(always)]
fn gather<S: Simd, G: Group>(s: S, panels: &Panels, token: usize, out: &mut [f32]) {
    for (out, group) in out.iter_mut().zip(panels.panel::<G>(token / LANES)) {
        *out = s.store(group.widen(s))[token % LANES];
    }
}
