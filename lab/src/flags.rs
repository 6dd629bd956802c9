//! The ranges of numeric flags, and the rounding of their defaults.

use clap::builder::RangedU64ValueParser;

/// No prompt or answer is longer. It keeps a slip of the finger from exhausting memory.
pub(crate) const MAX_LENGTH: usize = 10_000_000;

/// A whole number from `least` to `most`.
pub(crate) fn count(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}

/// A number of tokens or words.
pub(crate) fn length(least: usize) -> RangedU64ValueParser<usize> {
    count(least, MAX_LENGTH)
}

/// Keeps three significant digits.
pub(crate) fn round_down(number: usize) -> usize {
    let unit = 10usize.pow(number.checked_ilog10().unwrap_or(0).saturating_sub(2));
    number / unit * unit
}

/// Numbers as a flag takes them: `1,2,3`.
pub(crate) fn list(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}
