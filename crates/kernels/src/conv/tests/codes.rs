//! The kernels for weights that stay as codes. Operands are small whole numbers, so no sum rounds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::case::{Case, axis, best};
use crate::conv::band::Border;
use crate::conv::filters::Packing;
use crate::gemm::kernel::{Buffer, PackedInput, TABLE_ROWS};
use crate::gemm::list::candidates;
use crate::gemm::packed::PackedWeights;
use crate::gemm::problem::{Operands, Problem};
use crate::simd::Line;
use crate::testing::Random;
use crate::{
    Activations, ActivationsMut, Coding, Convolution, Epilogue, FilterShape, Filters, Isa, Method,
    Order, Precision, QuantMatrix, Scales, Scheme, Values,
};

/// Every kind of value that codes of this width can have, with some way to hold the scales.
fn schemes(bits: usize, block: usize) -> Vec<Scheme> {
    let top = (1 << bits) - 1;
    let codebook = |reach: usize| {
        let entry = |code: usize| (2 * reach * code * code / (top * top)) as f32 - reach as f32;
        Values::Codebook((0..=top).map(entry).collect())
    };
    let even = |gap: f32| Values::Codebook((0..=top).map(|code| gap * code as f32 - 3.0).collect());
    let two_level = |inner| match block.is_power_of_two() {
        true => Scales::TwoLevel { inner, outer: 2 * block },
        false => Scales::Each(inner),
    };
    let scheme = |(scales, values)| Scheme { bits, block, scales, values };
    if bits == 16 {
        let floats = [Values::F16, Values::Bf16].map(Scheme::floats);
        return floats
            .into_iter()
            .chain([scheme((Scales::Each(Precision::F32), codebook(127)))])
            .collect();
    }
    let forms = [
        (Scales::Each(Precision::F16), Values::Centered((top / 2 + 1) as f32)),
        (Scales::Each(Precision::F32), Values::ZeroPoints(Precision::U8)),
        (Scales::Shared, Values::ZeroPoints(Precision::F32)),
        (two_level(Precision::U4), Values::Offsets),
        (two_level(Precision::I8), codebook(8)),
        (Scales::Each(Precision::F16), codebook(32)),
        (Scales::Each(Precision::F32), codebook(127)),
        (Scales::Each(Precision::F16), even(1.0)),
        (Scales::Each(Precision::F16), even(2.0)),
    ];
    forms.map(scheme).into()
}

/// A matrix of random codes, or else of the greatest, and its elements.
fn matrix(
    shape @ [rows, columns]: [usize; 2],
    scheme: &Scheme,
    order: Order,
    random: Option<&mut Random>,
) -> (Arc<QuantMatrix>, Vec<i16>) {
    let top = if scheme.is_float() { 255 } else { (1 << scheme.bits) - 1 };
    let codes: Vec<usize> = match random {
        Some(random) => (0..rows * columns).map(|_| random.below(top + 1)).collect(),
        None => vec![top; rows * columns],
    };
    let own = |row: usize| if scheme.scales == Scales::Shared { 0 } else { row };
    let is_two_level = matches!(scheme.scales, Scales::TwoLevel { .. });
    let scale = |row, block: usize| match [1.0, -2.0, 3.0, 0.0, 2.0f32][(own(row) + 2 * block) % 5]
    {
        scale if scheme.values == Values::Offsets => scale.abs(),
        scale => scale,
    };
    let shift = |row, block: usize| ((own(row) * 7 + block * 3) % (top.min(15) + 1)) as f32;
    let outer =
        |row: usize, run: usize| if is_two_level { [1.0, -1.0, 2.0][(row + run) % 3] } else { 1.0 };
    let element = |at: usize| {
        let (row, block, code) = (at / columns, at % columns / scheme.block, codes[at] as f32);
        let scale = scale(row, block) * outer(row, block / 2);
        (match &scheme.values {
            Values::Centered(zero_point) => (code - zero_point) * scale,
            Values::ZeroPoints(_) => (code - shift(row, block)) * scale,
            Values::Offsets => code * scale - shift(row, block) * outer(row + 1, block / 2),
            Values::Codebook(entries) => entries[codes[at]] * scale,
            Values::F16 | Values::Bf16 => code - 100.0,
        }) as i16
    };
    // Without a second level to take the sign, offsets of 4 bits could not be negative.
    let (sign, scheme) = match (&scheme.values, is_two_level) {
        (Values::Offsets, false) => {
            (-1.0, Scheme { scales: Scales::Each(Precision::F16), ..scheme.clone() })
        }
        _ => (1.0, scheme.clone()),
    };
    let matrix = QuantMatrix::new(shape, scheme.clone(), order, |index, row| {
        let fill = |list: &mut Vec<f32>, number: &dyn Fn(usize) -> f32| {
            list.iter_mut().enumerate().for_each(|(at, out)| *out = number(at));
        };
        for (out, &code) in row.codes.iter_mut().zip(&codes[index * columns..]) {
            *out = match scheme.values {
                Values::F16 => half::f16::from_f32(code as f32 - 100.0).to_bits(),
                Values::Bf16 => half::bf16::from_f32(code as f32 - 100.0).to_bits(),
                _ => code as u16,
            };
        }
        fill(&mut row.scales, &|block| scale(index, block));
        fill(&mut row.zero_points, &|block| shift(index, block));
        fill(&mut row.offsets, &|block| sign * shift(index, block));
        fill(&mut row.outer_scales, &|run| outer(index, run));
        fill(&mut row.outer_offsets, &|run| -outer(index + 1, run));
    });
    (Arc::new(matrix), (0..rows * columns).map(element).collect())
}

#[test]
fn rows_come_back_from_either_order() {
    for (bits, order) in
        (1..=8).chain([16]).flat_map(|bits| [(bits, Order::Rows), (bits, Order::Strips)])
    {
        for scheme in [3, 16].into_iter().flat_map(|block| schemes(bits, block)) {
            let (matrix, weights) = matrix([19, 70], &scheme, order, Some(&mut Random(1)));
            let (mut decode, mut row) = (matrix.decoder(), [0.0; 70]);
            for (index, expected) in weights.as_chunks::<70>().0.iter().enumerate() {
                decode(index, &mut row);
                assert_eq!(row, expected.map(f32::from), "{scheme:?} in {order:?}");
                assert!(row.iter().all(|weight| weight.abs() <= matrix.bound()));
            }
        }
    }
}

#[test]
fn a_matrix_takes_the_bits_of_its_scheme() {
    let two_level = |inner| Scales::TwoLevel { inner, outer: 256 };
    let sizes = [
        (1, 128, Scales::Each(Precision::F16), Values::Centered(0.5), 36),
        (2, 16, two_level(Precision::U4), Values::Offsets, 84),
        (5, 32, Scales::Each(Precision::F16), Values::Offsets, 192),
        (6, 16, two_level(Precision::I8), Values::Centered(32.0), 210),
    ];
    for (bits, block, scales, values, bytes_for_256) in sizes {
        let scheme = Scheme { bits, block, scales, values };
        let matrix = QuantMatrix::new([64, 512], scheme, Order::Strips, |_, _| {});
        assert_eq!(matrix.bytes(), 128 * bytes_for_256);
    }
}

/// Checks every kernel that takes the matrix, and returns their names.
fn check(
    case: &Case,
    levels: &[u8],
    span: usize,
    (matrix, weights): (Arc<QuantMatrix>, Vec<i16>),
) -> Vec<String> {
    let floats: Vec<f32> = levels.iter().map(|&level| f32::from(level) - 127.0).collect();
    let expected = case.reference(levels, &weights);
    let problems = Problem::rounded(case.shape, &matrix, span)
        .into_iter()
        .chain([case.problem(Operands::Floats)]);
    let kernels = problems.flat_map(|problem| candidates(best(), problem));
    let (isa, shape, border) =
        (best(), case.shape, Border::Floats { pad: 0.0, adds_nothing: true });
    (kernels.map(|kernel| Packing::Direct(PackedWeights::of_codes(kernel, Arc::clone(&matrix)))))
        .map(|packing| Filters { isa, shape, border, packing })
        .inspect(|filters| case.check(Activations::Floats(&floats), filters, &expected))
        .map(|filters| filters.kernel().name())
        .collect()
}

/// A layer whose inputs are from -127 to 127.
fn case(pixels: usize, taps: usize, channels: usize, filters: usize) -> Case {
    let axes = [axis(pixels, taps, 1, 1, [taps - 1, 0]), axis(1, 1, 1, 1, [0, 0])];
    let coding = Coding { levels: 255, first: -127, gap: 1, pad: 0 };
    Case::new(1, axes, [1, channels, filters], coding, vec![0])
}

pub(super) fn check_every_form() -> BTreeSet<String> {
    let (mut tested, mut random) = (BTreeSet::new(), Random(5));
    for bits in (1..=8).chain([16]) {
        for [pixels, taps, channels, filters, block, span] in [
            [1, 1, 97, 65, 32, 32],
            [1, 1, 40, 17, 16, 16],
            [3, 1, 40, 3, 16, 16],
            [1, 1, 48, 3, 32, 16],
            [3, 1, 40, 3, 32, 16],
            // More steps than are decoded at once.
            [3, 1, 1280, 3, 32, 64],
            [3, 1, 1280, 3, 16, 32],
            [3, 1, 1280, 3, 32, 32],
            [9, 1, 96, 17, 64, 32],
            [4, 1, 5, 70, 5, 32],
            [3, 2, 32, 3, 32, 32],
            [1, 1, 128, 3, 64, 64],
            [3, 1, 256, 3, 256, 128],
            // Two blocks make a span, if they are under one outer scale.
            [9, 1, 96, 17, 16, 32],
            [1, 1, 128, 35, 32, 64],
        ] {
            let case = case(pixels, taps, channels, filters);
            // With the same largest magnitude in each step, rounding changes nothing.
            let (mut levels, _) = case.draw(&mut random);
            levels
                .chunks_mut(channels)
                .flat_map(|cell| cell.chunks_mut(span))
                .for_each(|step| step[0] = 0);
            for scheme in schemes(bits, block) {
                let matrix =
                    matrix([filters, taps * channels], &scheme, Order::Strips, Some(&mut random));
                let names = check(&case, &levels, span, matrix);
                // A name has the span, and each kernel should count once.
                let counted =
                    |name: &String| span == if name.starts_with("two-level") { 64 } else { 32 };
                tested.extend(names.into_iter().filter(counted));
            }
        }
        for (level, span) in [(0, 32), (254, 32), (0, 128)] {
            for scheme in schemes(bits, span) {
                check(
                    &case(4, 1, 128, 2),
                    &[level; 512],
                    span,
                    matrix([2, 128], &scheme, Order::Strips, None),
                );
            }
        }
    }
    tested
}

#[test]
fn tables_and_tiles_and_lone_rows_give_the_same_bits() {
    let signs = Values::Codebook(vec![-1.0, 1.0].into());
    let uneven = Values::Codebook(vec![-1.0, 0.0, 3.0, 1.0].into());
    // Tables are filled several times for so many columns, and the rows leave a tile half empty.
    let (mut random, [filters, columns, rows]) = (Random(3), [150, 768, 41]);
    let input: Vec<f32> = (0..rows * columns).map(|_| random.float()).collect();
    for (bits, codes, block, span, values) in [
        (1, 0..2, 128, 128, signs.clone()),
        (1, 0..2, 256, 128, Values::ZeroPoints(Precision::U4)),
        (1, 0..2, 128, 128, Values::Codebook(vec![1.0, -1.0].into())),
        (1, 0..2, 32, 32, signs),
        (2, 0..3, 256, 128, Values::Centered(1.0)),
        (2, 1..4, 32, 32, Values::ZeroPoints(Precision::U4)),
        (2, 0..3, 64, 64, uneven),
    ] {
        let scheme = Scheme { bits, block, scales: Scales::Each(Precision::F32), values };
        let matrix =
            Arc::new(QuantMatrix::new([filters, columns], scheme, Order::Strips, |_, row| {
                row.codes.fill_with(|| (codes.start + random.below(codes.len())) as u16);
                row.scales.fill_with(|| random.float());
                row.zero_points.fill_with(|| random.below(4) as f32);
            }));
        let (isa, shape) = (best(), FilterShape::dense(filters, columns));
        for kernel in candidates(isa, Problem::rounded(shape, &matrix, span).unwrap()) {
            let weights = PackedWeights::of_codes(kernel, Arc::clone(&matrix));
            let (mut packed, mut buffer) = (PackedInput::default(), Buffer::default());
            weights.pack_input(isa, bytemuck::cast_slice(&input), rows, &mut packed);
            let cells = packed.bytes(&[]).chunks(weights.layout.cell_bytes()).take(rows);
            let mut by_tables = vec![0.0; rows * filters];
            let groups = by_tables.chunks_mut(TABLE_ROWS * filters);
            for (cells, out) in Vec::from_iter(cells).chunks(TABLE_ROWS).zip(groups) {
                let mut write = |strips: Range<usize>, sums: &[Line], stride| {
                    for (out, sums) in out.chunks_mut(filters).zip(sums.chunks(stride)) {
                        let own = &mut out[16 * strips.start..filters.min(16 * strips.end)];
                        own.copy_from_slice(&bytemuck::cast_slice(sums)[..own.len()]);
                    }
                };
                let tables = weights.tables.as_ref().expect("the weights have two or three codes");
                tables.multiply(&matrix, 0..filters.div_ceil(16), cells, &mut buffer, &mut write);
            }
            let (border, packing) =
                (Border::Floats { pad: 0.0, adds_nothing: true }, Packing::Direct(weights));
            let filters = Filters { isa, shape, border, packing };
            for at_once in [1, 7, rows] {
                let parts =
                    input.chunks(at_once * columns).flat_map(|rows| multiply(&filters, rows));
                assert!(
                    parts.eq(by_tables.iter().copied()),
                    "{filters:?}, {matrix:?}, {at_once} rows"
                );
            }
        }
    }
}

#[test]
fn a_wide_layer_takes_tables_and_is_exact() {
    let case = case(67, 1, 128, 2700);
    let (mut levels, _) = case.draw(&mut Random(4));
    levels.chunks_mut(128).for_each(|step| step[0] = 0);
    let weights = matrix([2700, 128], &schemes(1, 128)[8], Order::Strips, Some(&mut Random(5)));
    let filters = Filters::from_codes(best(), case.shape, 0.0, Arc::clone(&weights.0), Some(128));
    let Packing::Direct(PackedWeights { tables: Some(tables), .. }) = &filters.packing else {
        panic!("1-bit weights have tables")
    };
    assert!(tables.least_rows(1350) <= TABLE_ROWS);
    let floats: Vec<f32> = levels.iter().map(|&level| f32::from(level) - 127.0).collect();
    let expected = case.reference(&levels, &weights.1);
    case.check(Activations::Floats(&floats), &filters, &expected);
    for rows in [3, 33, 35] {
        assert!(multiply(&filters, &floats[..128 * rows]) == expected[..2700 * rows], "{rows}");
    }
}

#[test]
fn tables_hold_the_largest_sums() {
    let [filters, columns, rows] = [1024, 128, TABLE_ROWS];
    let values = Values::Codebook(vec![1.0, -1.0].into());
    let scheme = Scheme { bits: 1, block: columns, scales: Scales::Shared, values };
    let matrix =
        Arc::new(QuantMatrix::new([filters, columns], scheme, Order::Strips, |at, row| {
            row.codes.fill(at as u16 % 2);
            row.scales.fill(1.0);
        }));
    let shape = FilterShape::dense(filters, columns);
    let filters = Filters::from_codes(best(), shape, 0.0, matrix, Some(columns));
    for input in [127.0, -127.0] {
        let sums = multiply(&filters, &vec![input; rows * columns]);
        assert!(sums.chunks(2).all(|sums| sums == [128.0 * input, -128.0 * input]));
    }
}

#[test]
fn many_rows_against_a_deep_layer_are_exact() {
    let case = case(200, 1, 1280, 3);
    let (mut levels, _) = case.draw(&mut Random(6));
    levels.chunks_mut(32).for_each(|step| step[0] = 0);
    let (matrix, weights) =
        matrix([3, 1280], &schemes(4, 32)[0], Order::Strips, Some(&mut Random(7)));
    let filters = Filters::from_codes(best(), case.shape, 0.0, matrix, Some(32));
    let floats: Vec<f32> = levels.iter().map(|&level| f32::from(level) - 127.0).collect();
    assert_eq!(multiply(&filters, &floats), case.reference(&levels, &weights));
}

/// The products of a dense layer with some rows.
fn multiply(filters: &Filters, input: &[f32]) -> Vec<f32> {
    let (rows, width) = (input.len() / filters.shape.channels, filters.shape.filters);
    let (axes, epilogue) = ([rows, 1].map(crate::Axis::pointwise), &Epilogue::identity(width));
    let conv =
        Convolution { axes, input: Activations::Floats(input), filters, epilogue, residual: None };
    let mut out = vec![0.0; rows * width];
    conv.shares(1, 0, ActivationsMut::Floats(&mut out)).for_each(|share| _ = conv.run(share));
    out
}

#[test]
fn rounding_is_close_and_does_not_depend_on_the_other_rows() {
    // Rows of whole steps are rounded together with their neighbours.
    [160, 200].into_iter().for_each(check_rounding);
}

fn check_rounding(columns: usize) {
    let (mut random, rows) = (Random(2), 20);
    let (matrix, weights) =
        matrix([rows, columns], &schemes(4, 32)[1], Order::Strips, Some(&mut random));
    let mut input: Vec<f32> = (0..7 * columns).map(|_| random.float()).collect();
    input[..columns].fill(1e-42);
    (input[columns + 3], input[3 * columns - 1]) = (f32::NAN, f32::INFINITY);
    for isa in Isa::supported() {
        let shape = FilterShape::dense(rows, columns);
        let filters = &Filters::from_codes(isa, shape, 0.0, Arc::clone(&matrix), Some(32));
        assert_eq!(filters.method(), Method::Rounded);
        let multiply = |input: &[f32]| multiply(filters, input);
        let together = multiply(&input);
        for (index, (input, sums)) in input.chunks(columns).zip(together.chunks(rows)).enumerate() {
            if matches!(index, 1 | 2) {
                assert!(sums.iter().all(|sum| sum.is_nan()), "{isa:?}");
                continue;
            }
            assert_eq!(multiply(input), sums, "{isa:?}");
            for (sum, weights) in sums.iter().zip(weights.chunks(columns)) {
                let exact: f32 =
                    input.iter().zip(weights).map(|(x, &weight)| x * f32::from(weight)).sum();
                let room: f32 = weights.iter().map(|&weight| f32::from(weight).abs() / 254.0).sum();
                assert!((sum - exact).abs() <= room / 2.0, "{isa:?}: {sum} is not {exact}");
            }
        }
    }
}
