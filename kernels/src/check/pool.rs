//! Checks of the copies between the tiers.

use super::Report;
use super::fixture::{Finding, identical, random};
use crate::{Backend, BlockPair, Direction, KvLayout, KvPool};

const BLOCKS: u32 = 8;

pub fn check(backend: &Backend, report: &mut Report) {
    report.add("KV pool: store and restore", format!("{BLOCKS} blocks"), round_trip(backend));
}

/// Sends blocks to the host and back to other places, some as neighbours, and requires the rest to be untouched.
fn round_trip(backend: &Backend) -> Finding {
    let layout = KvLayout { layers: 2, kv_heads: 2, head_dim: 64, block_size: 16, dtype: backend.kv_dtype(None)? };
    let contents = |block: u32| random(block.into(), layout.block_bytes() / size_of::<f32>(), 1.0);
    let mut pool = KvPool::new(backend, layout, BLOCKS as usize, BLOCKS as usize)?;
    for block in 0..BLOCKS {
        pool.write_block(block, bytemuck::cast_slice(&contents(block)))?;
    }

    let pairs = |pairs: [(u32, u32); 4]| pairs.map(|(device, host)| BlockPair { device, host });
    pool.copy(Direction::Store, &pairs([(0, 5), (1, 6), (2, 7), (7, 0)]))?.wait()?;
    let mut restore = pool.copy(Direction::Restore, &pairs([(4, 6), (3, 5), (0, 0), (6, 7)]))?;
    if Some(restore.wait()?) != restore.poll()? {
        return Err("a finished copy does not say so when it is polled".into());
    }

    let mut actual = Vec::new();
    for block in 0..BLOCKS {
        actual.extend(pool.read_block(block)?.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)));
    }
    identical(&actual, &[7, 1, 2, 0, 1, 5, 2, 7].map(contents).concat())
}
