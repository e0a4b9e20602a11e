//! Every format on every instruction set, against plain loops.

use super::{BlockScales, RowFormat, Table, ZeroPoints, encode_row, finite_range};
use crate::testing::Random;
use crate::{Bags, Isa, Keys, Numbers, Poll};

const ROWS: usize = 5;
const WIDTHS: [usize; 11] = [8, 16, 24, 32, 40, 48, 56, 64, 72, 128, 184];

/// By the definition of the type.
fn half_value(half: u16) -> f32 {
    let (exponent, fraction) = (i32::from(half >> 10 & 31), f32::from(half & 1023) / 1024.0);
    let magnitude = match exponent {
        0 => fraction * 2f32.powi(-14),
        31 if fraction == 0.0 => f32::INFINITY,
        31 => f32::NAN,
        _ => (1.0 + fraction) * 2f32.powi(exponent - 15),
    };
    if half >> 15 == 1 { -magnitude } else { magnitude }
}

fn code(bytes: &[u8], bits: usize, at: usize) -> usize {
    (usize::from(bytes[at * bits / 8]) >> (at * bits % 8)) % (1 << bits)
}

fn random_bytes(random: &mut Random, len: usize) -> Vec<u8> {
    (0..len).map(|_| random.below(256) as u8).collect()
}

/// Small whole numbers, so that every sum is exact.
fn whole(random: &mut Random, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.below(9) as f32 - 4.0).collect()
}

/// `value` takes a row and a column.
fn check(bytes: &[u8], format: RowFormat, width: usize, value: impl Fn(usize, usize) -> f32) {
    let (offsets, stride) = ([2, 2, 3, 6, 6, 150], width + 3);
    let keys: Vec<i32> = (0..155).map(|at| (at * at + at / 3) % ROWS as i32).collect();
    let long_keys: Vec<i64> = keys.iter().map(|&key| key.into()).collect();
    let weights = whole(&mut Random(1), keys.len());
    for (typed, weights, mean, padding) in [
        (Keys::I32(&keys), None, false, None),
        (Keys::I64(&long_keys), Some(&weights[..]), false, Some(1)),
        (Keys::I32(&keys), None, true, Some(4)),
    ] {
        let mut expected = vec![-7.0; 4 * stride + width];
        for (bounds, out) in offsets.windows(2).zip(expected.chunks_mut(stride)) {
            let kept = (bounds[0]..bounds[1]).filter(|&at| Some(keys[at] as usize) != padding);
            let divisor = if mean { kept.clone().count().max(1) } else { 1 };
            for (column, out) in out[..width].iter_mut().enumerate() {
                let term = |at: usize| {
                    weights.map_or(1.0, |weights| weights[at]) * value(keys[at] as usize, column)
                };
                *out = kept.clone().map(term).sum::<f32>() / divisor as f32;
            }
        }
        let bags = Bags { keys: typed, offsets: &offsets, weights, mean, width };
        let table = Table { bytes, format, padding };
        for isa in Isa::supported() {
            let mut actual = vec![-7.0; expected.len()];
            bags.prefetch_rows(&table);
            bags.pool_rows(isa, &Poll::never(), &table, &mut actual, stride);
            assert_eq!(actual, expected, "{isa:?}, width {width}, padding {padding:?}");
        }
    }
}

#[test]
fn floats_and_computed_rows() {
    for width in [1, 3, 15, 17, 63, 65].into_iter().chain(WIDTHS) {
        let values = whole(&mut Random(2), ROWS * width);
        let value = |row, column| values[row * width + column];
        check(bytemuck::cast_slice(&values), RowFormat::F32, width, value);
        let write = |row, out: &mut [f32]| out.copy_from_slice(&values[row * width..][..width]);
        check(&[], RowFormat::Computed(&write), width, value);

        let mut random = Random(3);
        let halves: Vec<u16> = values.iter().map(|_| 0x4000 + random.below(0x800) as u16).collect();
        let value = |row, column| half_value(halves[row * width + column]);
        check(bytemuck::cast_slice(&halves), RowFormat::F16, width, value);
    }
}

#[test]
fn every_float16_is_read_exactly() {
    let halves: Vec<u16> = (0..=u16::MAX).collect();
    let (keys, width) = (Keys::I32(&[0]), halves.len());
    let bags = Bags { keys, offsets: &[0, 1], weights: None, mean: false, width };
    let table =
        Table { bytes: bytemuck::cast_slice(&halves), format: RowFormat::F16, padding: None };
    for isa in Isa::supported() {
        let mut out = vec![0.0; width];
        bags.pool_rows(isa, &Poll::never(), &table, &mut out, width);
        for (&half, actual) in halves.iter().zip(out) {
            let expected = half_value(half);
            assert!(actual == expected || actual.is_nan() && expected.is_nan(), "{isa:?}, {half}");
        }
    }
}

#[test]
fn fused_rows() {
    let mut random = Random(4);
    for bits in [8, 4, 2] {
        for width in [8 / bits, 16 + 8 / bits, 64 - 8 / bits].into_iter().chain(WIDTHS) {
            let codes = random_bytes(&mut random, ROWS * width * bits / 8);
            let halves = |row: usize| [0x3800 + 0x100 * row as u16, 0xc400 - 0x200 * row as u16];
            let mut bytes = Vec::new();
            for (row, codes) in codes.chunks(width * bits / 8).enumerate() {
                bytes.extend(codes);
                match bits {
                    8 => bytes
                        .extend(halves(row).map(|half| half_value(half).to_le_bytes()).concat()),
                    _ => bytes.extend(halves(row).map(u16::to_le_bytes).concat()),
                }
            }
            check(&bytes, RowFormat::Fused { bits }, width, |row, column| {
                let [scale, bias] = halves(row).map(half_value);
                code(&codes, bits, row * width + column) as f32 * scale + bias
            });
        }
    }
}

#[test]
fn codes_with_their_scales_apart() {
    let mut random = Random(5);
    let entries: [f32; 256] = whole(&mut random, 256).try_into().unwrap();
    for width in WIDTHS {
        for (block, rows) in [(width, 1), (width, ROWS), (8, 1), (8, ROWS)] {
            let (count, stride) = (rows * width / block, if rows == 1 { 0 } else { width / block });
            let (values, bytes) =
                (whole(&mut random, count), random_bytes(&mut random, ROWS * width));
            let scales = BlockScales { values: &Numbers::new(&values), stride, block };
            let place = |row, column| (row * width + column) / block % count;
            let each: Vec<f32> = (0..count).map(|_| random.below(128) as f32).collect();
            let listed = Numbers::new(&each);
            for (bits, is_signed, is_shared) in [
                (8, true, true),
                (8, false, false),
                (4, false, false),
                (2, false, true),
                (1, false, false),
            ] {
                let zero_points =
                    if is_shared { ZeroPoints::Shared(each[0]) } else { ZeroPoints::Each(&listed) };
                let format = RowFormat::Affine { bits, is_signed, zero_points, scales };
                check(&bytes[..ROWS * width * bits / 8], format, width, |row, column| {
                    let (code, at) = (code(&bytes, bits, row * width + column), place(row, column));
                    let code = if is_signed { f32::from(code as i8) } else { code as f32 };
                    (code - each[if is_shared { 0 } else { at }]) * values[at]
                });
            }
            for bits in [1, 2, 4, 8] {
                let format = RowFormat::Codebook { bits, entries: &entries, scales };
                check(&bytes[..ROWS * width * bits / 8], format, width, |row, column| {
                    entries[code(&bytes, bits, row * width + column)] * values[place(row, column)]
                });
            }
        }
    }
}

#[test]
fn a_row_is_measured_and_rounded() {
    let mut random = Random(6);
    for (isa, width) in
        Isa::supported().into_iter().flat_map(|isa| WIDTHS.map(|width| (isa, width)))
    {
        let mut row: Vec<f32> =
            (0..width).map(|_| random.below(1200) as f32 / 4.0 - 20.0).collect();
        let range = [f32::min, f32::max].map(|pick| row.iter().copied().reduce(pick).unwrap());
        assert_eq!(finite_range(isa, &row), Some(range));
        for (bits, factor) in [(8, 1.0), (4, 0.0625), (2, 0.015625)] {
            let mut out = vec![0; width * bits / 8];
            encode_row(isa, &row, [1.0, factor], bits, &mut out);
            for (at, value) in row.iter().enumerate() {
                let nearest = ((value - 1.0) * factor).round_ties_even() as usize;
                assert_eq!(code(&out, bits, at), nearest.min((1 << bits) - 1), "{isa:?}, {value}");
            }
        }
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            row[width - 1] = bad;
            assert_eq!(finite_range(isa, &row), None);
        }
    }
}
