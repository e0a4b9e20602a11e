//! What the quantizers share: ways to round, ranges of codes, and checks of their parameters.

use std::ops::RangeInclusive;

use crate::error::{Result, bail, ensure};
use crate::ops::elementwise::Tile;
use crate::tensor::{DType, TensorView};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    HalfEven,
    HalfAwayFromZero,
    HalfTowardZero,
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
            Self::HalfEven | Self::HalfTowardZero => t.round_ties_even(),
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

/// The value of a parameter that must be the same for every element.
pub(super) fn check_uniform(name: &str, parameter: TensorView) -> Result<f32> {
    let Some((&first, rest)) = parameter.values::<f32>().split_first() else {
        bail!(Value, "{name} is empty, but must hold a number");
    };
    ensure!(!first.is_nan(), Value, "{name} is NaN, but must be a number");
    if let Some(other) = rest.iter().find(|&&other| other != first) {
        bail!(Unsupported, "{name} holds {first} and {other}, but must be the same everywhere");
    }
    Ok(first)
}

/// Like [`check_uniform`], for a whole number in a range.
pub(super) fn check_whole(
    name: &str,
    parameter: TensorView,
    range: RangeInclusive<f32>,
) -> Result<()> {
    let value = check_uniform(name, parameter)?;
    ensure!(
        range.contains(&value) && value.fract() == 0.0,
        Value,
        "{name} is {value}, but must be a whole number from {} to {}",
        range.start(),
        range.end()
    );
    Ok(())
}

pub(crate) fn check_bits(name: &str, bits: TensorView) -> Result<()> {
    check_whole(name, bits, 1.0..=64.0)
}

/// The value of a parameter that has passed [`check_uniform`].
pub(super) fn uniform(parameter: Tile) -> f32 {
    parameter.values()[0]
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
