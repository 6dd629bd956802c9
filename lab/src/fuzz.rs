//! Damaged input for the tests of the parsers. `PROPTEST_CASES=100000 cargo test -p rekindle-lab damaged` tries more.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{Findings, LabError};

const NUMBERS: &str = "0 1 -1 -0.0 0.5 3 1e-300 1e15 1e308 1e999 nan inf 4294967295 4294967296 9223372036854775807 \
                       18446744073709551615 18446744073709551616 null true \"7\" \"\" [] {}";
const FRAGMENTS: [&str; 16] =
    ["\u{feff}", "\n", "\r", "\r\n", "\"", "\\", ",", ";", ":", "=", "[", "]", "{", "}", "é", "\u{1b}[2J"];

#[derive(Debug, Clone)]
enum Damage {
    /// Replaces a number, which mostly leaves the syntax whole and so reaches the checks behind it.
    Number(&'static str),
    Insert(&'static str),
    Prepend(&'static str),
    Byte(u8),
    Drop(usize),
    Repeat(usize),
    Cut,
}

/// `sample` with a few faults.
pub fn damaged(sample: &'static str) -> impl Strategy<Value = Vec<u8>> {
    let damage = prop_oneof![
        12 => select(NUMBERS.split_whitespace().collect::<Vec<_>>()).prop_map(Damage::Number),
        2 => select(&FRAGMENTS[..]).prop_map(Damage::Insert),
        1 => select(&FRAGMENTS[..]).prop_map(Damage::Prepend),
        1 => any::<u8>().prop_map(Damage::Byte),
        1 => (1..40usize).prop_map(Damage::Drop),
        1 => (1..40usize).prop_map(Damage::Repeat),
        1 => Just(Damage::Cut),
    ];
    let damages = prop::collection::vec((any::<Index>(), damage), 1..4);
    damages.prop_map(|damages| damages.into_iter().fold(sample.into(), apply))
}

fn apply(mut bytes: Vec<u8>, (place, damage): (Index, Damage)) -> Vec<u8> {
    let at = place.index(bytes.len() + 1);
    let until = |length: usize| bytes.len().min(at + length);
    let (range, new) = match damage {
        Damage::Number(number) => {
            let start = at + bytes[at..].iter().position(u8::is_ascii_digit).unwrap_or(0);
            let digits = bytes[start..].iter().take_while(|&&byte| byte.is_ascii_digit() || byte == b'.').count();
            (start..start + digits, number.into())
        }
        Damage::Insert(text) => (at..at, text.into()),
        Damage::Prepend(text) => (0..0, text.into()),
        Damage::Byte(byte) => (at..until(1), vec![byte]),
        Damage::Drop(length) => (at..until(length), Vec::new()),
        Damage::Repeat(length) => (at..at, bytes[at..until(length)].to_vec()),
        Damage::Cut => (at..bytes.len(), Vec::new()),
    };
    bytes.splice(range, new);
    bytes
}

/// Saves `bytes` as a file and reads it. A refusal must name the file, and must not steer a terminal.
pub fn read_or_refuse<T>(bytes: &[u8], read: impl FnOnce(&Path) -> Result<T, LabError>) -> Option<T> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let check = |error: &LabError| {
        let message = error.to_string();
        assert!(
            message.starts_with(file.path().to_str().unwrap()) && !message.contains(char::is_control),
            "{message:?}"
        );
    };
    read(file.path()).inspect_err(check).ok()
}

/// Writes findings in every form.
pub fn present(findings: &impl Findings) {
    serde_json::to_string(findings).unwrap();
    let report = findings.report();
    assert!(report.html().unwrap().ends_with("</html>") && !report.to_string().contains('\u{1b}'));
}
