//! The types of tensors. Adding one takes a row here, and a function in `blocks.rs`.

use std::borrow::Cow;

use demitasse_kernels::Precision::{self, F16, F32, I8, U4, U8};
use demitasse_kernels::Values::{self, Centered, Codebook, Offsets};
use demitasse_kernels::{Row, Scales, Scheme};

use super::blocks;
use crate::error::{Result, bail};

#[derive(Debug)]
pub(super) struct Type {
    pub number: u32,
    pub name: &'static str,
    /// The weights and the bytes of the unit that the file repeats.
    pub weights: usize,
    pub bytes: usize,
    /// `None` for float32.
    pub coding: Option<Coding>,
}

#[derive(Debug)]
pub(super) struct Coding {
    pub scheme: Scheme,
    /// Takes the bytes of a row.
    pub unpack: fn(&[u8], &mut Row),
}

/// Its one float32 scale follows all the codes, and is padded to so many bytes.
pub(super) const I2_S: u32 = 36;
pub(super) const I2_S_TRAILER: usize = 32;

/// Some files have the second type under the number of the first.
pub(super) const Q2_0: u32 = 42;
pub(super) const Q2_0_BY_128: u32 = 142;

const SIGNS: Values = Codebook(Cow::Borrowed(&[-1.0, 1.0]));
const UNEVEN: Values = Codebook(Cow::Borrowed(&[
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
]));

const fn one_level(bits: usize, block: usize, values: Values) -> Scheme {
    Scheme { bits, block, scales: Scales::Each(F16), values }
}

const fn two_levels(bits: usize, block: usize, inner: Precision, values: Values) -> Scheme {
    Scheme { bits, block, scales: Scales::TwoLevel { inner, outer: 256 }, values }
}

const fn coded(
    (number, name): (u32, &'static str),
    [weights, bytes]: [usize; 2],
    scheme: Scheme,
    unpack: fn(&[u8], &mut Row),
) -> Type {
    Type { number, name, weights, bytes, coding: Some(Coding { scheme, unpack }) }
}

const WHOLE_ROW: Scheme =
    Scheme { bits: 2, block: usize::MAX, scales: Scales::Each(F32), values: Centered(1.0) };

static TYPES: [Type; 21] = [
    Type { number: 0, name: "F32", weights: 1, bytes: 4, coding: None },
    coded((1, "F16"), [1, 2], Scheme::floats(Values::F16), blocks::halves),
    coded((30, "BF16"), [1, 2], Scheme::floats(Values::Bf16), blocks::halves),
    coded((41, "Q1_0"), [128, 18], one_level(1, 128, SIGNS), blocks::q1_0),
    coded((Q2_0, "Q2_0"), [64, 18], one_level(2, 64, Centered(1.0)), blocks::q2_0::<64, 18>),
    coded(
        (Q2_0_BY_128, "Q2_0 in blocks of 128"),
        [128, 34],
        one_level(2, 128, Centered(1.0)),
        blocks::q2_0::<128, 34>,
    ),
    coded((34, "TQ1_0"), [256, 54], one_level(2, 256, Centered(1.0)), blocks::tq1_0),
    coded((35, "TQ2_0"), [256, 66], one_level(2, 256, Centered(1.0)), blocks::tq2_0),
    coded((I2_S, "I2_S"), [128, 32], WHOLE_ROW, blocks::i2_s),
    coded((2, "Q4_0"), [32, 18], one_level(4, 32, Centered(8.0)), blocks::q4_0),
    coded((3, "Q4_1"), [32, 20], one_level(4, 32, Offsets), blocks::q4_1),
    coded((6, "Q5_0"), [32, 22], one_level(5, 32, Centered(16.0)), blocks::q5_0),
    coded((7, "Q5_1"), [32, 24], one_level(5, 32, Offsets), blocks::q5_1),
    coded((8, "Q8_0"), [32, 34], one_level(8, 32, Centered(128.0)), blocks::q8_0),
    coded((10, "Q2_K"), [256, 84], two_levels(2, 16, U4, Offsets), blocks::q2_k),
    coded((11, "Q3_K"), [256, 110], two_levels(3, 16, I8, Centered(4.0)), blocks::q3_k),
    coded((12, "Q4_K"), [256, 144], two_levels(4, 32, U8, Offsets), blocks::q4_k),
    coded((13, "Q5_K"), [256, 176], two_levels(5, 32, U8, Offsets), blocks::q5_k),
    coded((14, "Q6_K"), [256, 210], two_levels(6, 16, I8, Centered(32.0)), blocks::q6_k),
    coded((20, "IQ4_NL"), [32, 18], one_level(4, 32, UNEVEN), blocks::q4_0),
    coded((23, "IQ4_XS"), [256, 136], two_levels(4, 32, I8, UNEVEN), blocks::iq4_xs),
];

/// So that they are refused by name.
const OTHERS: [(u32, &str); 17] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (43, "F8_E4M3"),
];

impl Type {
    pub(super) fn find(number: u32) -> Result<&'static Self> {
        if let Some(found) = TYPES.iter().find(|known| known.number == number) {
            return Ok(found);
        }
        let other = OTHERS.iter().find(|other| other.0 == number);
        let name = other.map_or_else(|| format!("number {number}"), |other| other.1.to_owned());
        let names = TYPES.iter().filter(|known| known.number != Q2_0_BY_128);
        let names = Vec::from_iter(names.map(|known| known.name)).join(", ");
        bail!(Unsupported, "the type {name} is not supported; these are: {names}")
    }

    /// The bytes of a tensor. Too many give the largest number.
    pub(super) fn size(&self, shape: &[usize]) -> Result<u64> {
        let (columns, Self { name, weights, .. }) = (*shape.last().unwrap_or(&1), self);
        if !columns.is_multiple_of(*weights) {
            bail!(Format, "a row has {columns} weights, but {name} needs a multiple of {weights}");
        }
        let len = shape.iter().try_fold(1u64, |len, &size| len.checked_mul(size as u64));
        let bytes = len.and_then(|len| (len / *weights as u64).checked_mul(self.bytes as u64));
        let trailer = if self.number == I2_S { I2_S_TRAILER as u64 } else { 0 };
        Ok(bytes.unwrap_or(u64::MAX).saturating_add(trailer))
    }
}
