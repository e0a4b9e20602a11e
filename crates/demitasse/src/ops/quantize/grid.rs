//! What the quantizers share: ways to round, ranges of codes, and checks of their parameters.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::error::{Result, bail, ensure};
use crate::ops::List;
use crate::ops::elementwise::{Tile, TileMut};
use crate::tensor::{DType, TensorView};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    HalfEven,
    HalfAwayFromZero,
    HalfTowardZero,
    /// Positive ties go to even and negative ones toward zero, as on AMD's DPU.
    Dpu,
    Ceil,
    Floor,
    AwayFromZero,
    TowardZero,
}

/// Evaluates `$body` with `$round` as the rounding function, so that each mode gets its own loop.
macro_rules! match_rounding {
    ($rounding:expr, $round:ident => $body:expr) => {
        match_rounding!($rounding, $round => $body, [
            HalfEven: f32::round_ties_even,
            HalfAwayFromZero: f32::round,
            HalfTowardZero: |t: f32| if t.fract().abs() == 0.5 { t.trunc() } else { t.round_ties_even() },
            Dpu: |t: f32| if t.fract() == -0.5 { t.trunc() } else { t.round_ties_even() },
            Ceil: f32::ceil,
            Floor: f32::floor,
            AwayFromZero: |t: f32| t.abs().ceil().copysign(t),
            TowardZero: f32::trunc
        ])
    };
    ($rounding:expr, $round:ident => $body:expr, [$($mode:ident: $function:expr),+]) => {
        match $rounding {
            $($crate::ops::quantize::Rounding::$mode => {
                let $round = $function;
                $body
            })+
        }
    };
}

pub(super) use match_rounding;

impl Rounding {
    /// The same rounding in float64, for the loops that are not vectorized.
    pub(super) fn round(self, t: f64) -> f64 {
        match self {
            Self::HalfTowardZero if t.fract().abs() == 0.5 => t.trunc(),
            Self::Dpu if t.fract() == -0.5 => t.trunc(),
            Self::HalfEven | Self::HalfTowardZero | Self::Dpu => t.round_ties_even(),
            Self::HalfAwayFromZero => t.round(),
            Self::Ceil => t.ceil(),
            Self::Floor => t.floor(),
            Self::AwayFromZero => t.abs().ceil().copysign(t),
            Self::TowardZero => t.trunc(),
        }
    }
}

/// Which whole numbers a bit width stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CodeRange {
    pub is_signed: bool,
    /// Leaves out the lowest signed code, or the highest unsigned one.
    pub is_narrow: bool,
}

impl CodeRange {
    /// The lowest and the highest code.
    pub(crate) fn bounds(self, bits: f32) -> (f32, f32) {
        let (count, narrow) = (power_of_two(bits), f32::from(self.is_narrow));
        if self.is_signed {
            (narrow - count / 2.0, count / 2.0 - 1.0)
        } else {
            (0.0, count - 1.0 - narrow)
        }
    }
}

/// Exact for a whole exponent, which `exp2` does not promise.
pub(super) fn power_of_two(exponent: f32) -> f32 {
    let whole = exponent.floor();
    (2f64.powi(whole as i32) * f64::from(exponent - whole).exp2()) as f32
}

/// The type rule of a quantizer, whose first operands may be of any type. The rest describe its
/// format, and are float32, as is the result.
pub(super) fn quantizer_type(free: usize, count: usize, operands: &[DType]) -> Result<DType> {
    let given = operands.len();
    ensure!(given == count, Value, "the number of inputs is {given}, but must be {count}");
    if let Some(at) = (free..count).find(|&at| operands[at] != DType::F32) {
        bail!(Type, "input {at} is {}, but must be float32", operands[at]);
    }
    Ok(DType::F32)
}

/// Checks a parameter that describes a format, which may differ from element to element.
pub(super) fn check_numbers(name: &str, parameter: TensorView) -> Result<()> {
    ensure!(!parameter.is_empty(), Value, "{name} is empty, but must hold a number");
    check_each(name, parameter, |value| !value.is_nan(), "a number")
}

/// Like [`check_numbers`], for whole numbers in a range.
pub(super) fn check_whole(
    name: &str,
    parameter: TensorView,
    range: RangeInclusive<f32>,
) -> Result<()> {
    check_numbers(name, parameter)?;
    let rule = format_args!("a whole number from {} to {}", range.start(), range.end());
    check_each(name, parameter, |value| range.contains(&value) && value.fract() == 0.0, rule)
}

pub(crate) fn check_bits(name: &str, bits: TensorView) -> Result<()> {
    check_whole(name, bits, 1.0..=64.0)
}

fn check_each(
    name: &str,
    parameter: TensorView,
    is_valid: impl Fn(f32) -> bool,
    rule: impl Display,
) -> Result<()> {
    let values = parameter.values::<f32>();
    match values.iter().position(|&value| !is_valid(value)) {
        None => Ok(()),
        Some(_) if values.len() == 1 => bail!(Value, "{name} is {}, but must be {rule}", values[0]),
        Some(at) => bail!(Value, "{name} is {} at element {at}, but must be {rule}", values[at]),
    }
}

/// Cuts a tile into runs of elements that have one format, which the last `N` operands describe.
/// `quantize` gets each run's format, its other operands and its part of the result.
pub(super) fn for_each_format<const N: usize>(
    operands: &[Tile],
    out: TileMut,
    quantize: impl Fn([f32; N], &[Tile], TileMut),
) {
    let (numbers, formats) = operands.split_last_chunk::<N>().expect("the operands were counted");
    let format_at = |at: usize| formats.map(|parameter| parameter.values::<f32>()[at]);
    // Nearly every file has one format for a tensor, and comparing bytes is the quick way to tell.
    let is_uniform = |parameter: &Tile| {
        let words = parameter.values::<u32>();
        words[1..] == words[..words.len() - 1]
    };
    if formats.iter().all(is_uniform) {
        return quantize(format_at(0), numbers, out);
    }
    let (mut out, mut start, len) = (out, 0, formats[0].values::<f32>().len());
    while start < len {
        let format = format_at(start);
        let end = (start + 1..len).find(|&at| format_at(at) != format).unwrap_or(len);
        let run: List<Tile> = numbers.iter().map(|operand| operand.part(start..end)).collect();
        quantize(format, &run, out.part(start..end));
        start = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_rounds_its_own_way() {
        let table = [
            (Rounding::HalfEven, [2.0, -2.0, 1.0, -1.0, 4.0]),
            (Rounding::HalfAwayFromZero, [3.0, -3.0, 1.0, -1.0, 4.0]),
            (Rounding::HalfTowardZero, [2.0, -2.0, 1.0, -1.0, 3.0]),
            (Rounding::Dpu, [2.0, -2.0, 1.0, -1.0, 4.0]),
            (Rounding::Ceil, [3.0, -2.0, 2.0, -1.0, 4.0]),
            (Rounding::Floor, [2.0, -3.0, 1.0, -2.0, 3.0]),
            (Rounding::AwayFromZero, [3.0, -3.0, 2.0, -2.0, 4.0]),
            (Rounding::TowardZero, [2.0, -2.0, 1.0, -1.0, 3.0]),
        ];
        for (rounding, expected) in table {
            let actual = match_rounding!(rounding, round => [2.5, -2.5, 1.2, -1.2, 3.5].map(round));
            assert_eq!(actual, expected, "{rounding:?}");
            let wide = [2.5, -2.5, 1.2, -1.2, 3.5].map(|t| rounding.round(t) as f32);
            assert_eq!(wide, expected, "{rounding:?}");
        }
    }

    #[test]
    fn two_bits_make_four_ranges() {
        let bounds = |is_signed, is_narrow| CodeRange { is_signed, is_narrow }.bounds(2.0);
        assert_eq!([bounds(true, false), bounds(true, true)], [(-2.0, 1.0), (-1.0, 1.0)]);
        assert_eq!([bounds(false, false), bounds(false, true)], [(0.0, 3.0), (0.0, 2.0)]);
    }
}
