//! One task for each row.

use super::Argmax;

pub fn run(op: &Argmax, ids: &mut [u32], logits: &[f32]) {
    op.backend.cpu().threads.for_each_chunk(ids, 1, |row, id| {
        id[0] = crate::argmax(&logits[row * op.vocabulary..][..op.vocabulary]);
    });
}
