//! Floats of 16 and 8 bits, whose values the engine holds as float32.

use std::fmt;

use demitasse_kernels::{Isa, map1};

use super::{Cast, Function, Tile, TileMut};
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::exactly;
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SmallFloat {
    name: &'static str,
    /// The type of a tensor that stores it. The 8-bit floats have none.
    pub dtype: Option<DType>,
    mantissa_bits: i32,
    exponent_bias: i32,
    pub largest: f32,
    specials: Specials,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Specials {
    /// The top exponent is for infinities and NaNs, as in IEEE 754.
    Infinities,
    /// There is no infinity, and the code after the largest number is NaN.
    LastIsNan,
    /// There is no infinity, and the code of -0 is NaN.
    NegativeZeroIsNan,
}

impl SmallFloat {
    pub(crate) const FLOAT16: Self = Self {
        name: "float16",
        dtype: Some(DType::F16),
        mantissa_bits: 10,
        exponent_bias: 15,
        largest: 65504.0,
        specials: Specials::Infinities,
    };
    pub(crate) const BFLOAT16: Self = Self {
        name: "bfloat16",
        dtype: Some(DType::BF16),
        mantissa_bits: 7,
        exponent_bias: 127,
        largest: half::bf16::MAX.to_f32_const(),
        specials: Specials::Infinities,
    };
    pub(crate) const E4M3FN: Self = Self {
        name: "float8e4m3fn",
        dtype: None,
        mantissa_bits: 3,
        exponent_bias: 7,
        largest: 448.0,
        specials: Specials::LastIsNan,
    };
    pub(crate) const E4M3FNUZ: Self = Self {
        name: "float8e4m3fnuz",
        exponent_bias: 8,
        largest: 240.0,
        specials: Specials::NegativeZeroIsNan,
        ..Self::E4M3FN
    };
    pub(crate) const E5M2: Self = Self {
        name: "float8e5m2",
        dtype: None,
        mantissa_bits: 2,
        exponent_bias: 15,
        largest: 57344.0,
        specials: Specials::Infinities,
    };
    pub(crate) const E5M2FNUZ: Self = Self {
        name: "float8e5m2fnuz",
        exponent_bias: 16,
        specials: Specials::NegativeZeroIsNan,
        ..Self::E5M2
    };

    pub(crate) fn is_float8(self) -> bool {
        self.dtype.is_none()
    }

    /// The number that each byte stands for, in a format of 8 bits.
    pub(crate) fn byte_values(self) -> [f32; 256] {
        std::array::from_fn(|byte| {
            let (is_negative, code) = (byte >= 128, byte as i32 % 128);
            // Subnormals have the step of the first exponent, and lack the leading one.
            let doublings = ((code >> self.mantissa_bits) - 1).max(0);
            let steps = code - (doublings << self.mantissa_bits);
            let magnitude = steps as f32 * (1 << doublings) as f32 * self.least_step();
            let magnitude = match self.specials {
                Specials::NegativeZeroIsNan if is_negative && code == 0 => f32::NAN,
                _ if magnitude <= self.largest => magnitude,
                Specials::Infinities if steps == 1 << self.mantissa_bits => f32::INFINITY,
                _ => f32::NAN,
            };
            if is_negative { -magnitude } else { magnitude }
        })
    }

    /// The distance between subnormals. That of bfloat16 is itself subnormal in float32.
    fn least_step(self) -> f32 {
        2f64.powi(1 - self.exponent_bias - self.mantissa_bits) as f32
    }
}

impl fmt::Display for SmallFloat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Rounds float32 to the nearest value of a format, with ties to even, and keeps it as float32.
/// Any other type passes unchanged, since an importer may not know which it has.
#[derive(Debug)]
pub(crate) struct RoundTo {
    pub format: SmallFloat,
    /// Whether what is too large becomes the largest number, and not infinity or else NaN.
    pub saturates: bool,
}

impl Function for RoundTo {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        exactly(operands).map(|[x]| x)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        if out.dtype != DType::F32 {
            return out.bytes.copy_from_slice(operands[0].bytes);
        }
        let SmallFloat { mantissa_bits, largest, specials, .. } = self.format;
        let (epsilon, least_step) = (1.0 / (1 << mantissa_bits) as f32, self.format.least_step());
        let beyond = match specials {
            _ if self.saturates => largest,
            Specials::Infinities => f32::INFINITY,
            _ => f32::NAN,
        };
        // Adding 0 turns -0 into 0, and adding -0 changes nothing.
        let zero = if specials == Specials::NegativeZeroIsNan { 0.0 } else { -0.0 };
        map1(isa, operands[0].values(), out.values(), move |x: f32| {
            let binade = f32::from_bits(x.abs().min(largest).to_bits() & f32::INFINITY.to_bits());
            let step = (binade * epsilon).max(least_step);
            let rounded = (x / step).round_ties_even() * step;
            if rounded.abs() > largest { beyond.copysign(x) } else { rounded + zero }
        });
    }

    fn kind(&self) -> Kind<'_> {
        Kind::RoundTo { is_half: self.format.dtype.is_some() }
    }
}

/// Stores float32 as a float of 16 bits. Any other type passes unchanged, as in [`RoundTo`].
#[derive(Debug)]
pub(crate) struct StoreAs(pub DType);

impl Function for StoreAs {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        exactly(operands).map(|[x]| if x == DType::F32 { self.0 } else { x })
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        Cast(out.dtype).apply(isa, operands, out);
    }
}
