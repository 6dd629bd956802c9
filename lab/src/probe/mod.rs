//! Probes: each sends a workload that was made to test one property, and gives a verdict on it.

mod determinism;
mod evidence;
mod revisit;

use serde::Serialize;

pub use determinism::Determinism;
pub use revisit::Revisit;

use crate::report::{Report, Tone};

/// What a probe concluded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Holds,
    Violated,
    /// Nothing differed, but what was to be tested was not seen to happen.
    Inconclusive,
}

/// A verdict and its reason.
#[derive(Debug, Clone, Serialize)]
struct Judgement {
    verdict: Verdict,
    reason: String,
}

impl Verdict {
    /// The process's exit code. 2 is for a probe that could not run.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Holds => 0,
            Self::Violated => 1,
            Self::Inconclusive => 3,
        }
    }

    fn because(self, reason: impl Into<String>) -> Judgement {
        Judgement { verdict: self, reason: reason.into() }
    }
}

impl Judgement {
    fn conclude(&self, report: &mut Report) {
        let (tone, word) = match self.verdict {
            Verdict::Holds => (Tone::Good, "holds"),
            Verdict::Violated => (Tone::Bad, "violated"),
            Verdict::Inconclusive => (Tone::Doubtful, "inconclusive"),
        };
        report.conclusion(tone, format!("Verdict: {word}. {}", self.reason));
    }
}
