//! The kernels for weights that stay as codes. Operands are small whole numbers, so no sum rounds.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::case::{Case, axis, best};
use crate::conv::band::Border;
use crate::conv::filters::Packing;
use crate::gemm::list::candidates;
use crate::gemm::packed::PackedWeights;
use crate::gemm::problem::{Operands, Problem};
use crate::testing::Random;
use crate::{
    Activations, ActivationsMut, BlockMatrix, BlockShape, CodeValues, Coding, Convolution,
    Epilogue, FilterShape, Filters, Isa, Method,
};

#[derive(Clone, Copy, Debug)]
enum Values {
    Shared,
    Bytes,
    Floats,
    /// With entries up to this magnitude.
    Codebook(i16),
}

/// A matrix of random codes, or else of the greatest, and its elements.
fn matrix(
    shape: BlockShape,
    values: Values,
    random: Option<&mut Random>,
) -> (Arc<BlockMatrix>, Vec<i16>) {
    let (BlockShape { rows, columns, bits, block }, top) = (shape, (1 << shape.bits) - 1);
    let codes: Vec<usize> = match random {
        Some(random) => (0..rows * columns).map(|_| random.below(top + 1)).collect(),
        None => vec![top; rows * columns],
    };
    let scale = |row: usize, block: usize| [1.0, -2.0, 3.0, 0.0, 2.0][(row + 2 * block) % 5];
    let zero_point = |row: usize, block: usize| match values {
        Values::Shared => (top / 2 + 1) as f32,
        Values::Bytes => ((row * 7 + block * 3) % (top + 1)) as f32,
        _ => (row % 4 + block % 3) as f32 - 2.0,
    };
    let book = |reach: i16| {
        let entry = move |code: usize| {
            (2 * reach as usize * code * code / (top * top)) as f32 - f32::from(reach)
        };
        (0..=top).map(entry).collect::<Vec<_>>()
    };
    let book = if let Values::Codebook(reach) = values { Some(book(reach)) } else { None };
    let element = |at: usize| {
        let (row, block) = (at / columns, at % columns / block);
        let value =
            book.as_ref().map_or(codes[at] as f32 - zero_point(row, block), |book| book[codes[at]]);
        (value * scale(row, block)) as i16
    };
    let pack = |row: usize, out: &mut [u8]| {
        out.fill(0);
        for (at, &code) in codes[row * columns..][..columns].iter().enumerate() {
            let bytes = (code << (at * bits % 8)).to_le_bytes();
            out[at * bits / 8..].iter_mut().zip(bytes).for_each(|(out, byte)| *out |= byte);
        }
    };
    let values = book.as_deref().map_or(CodeValues::Even(&zero_point), CodeValues::Codebook);
    (
        Arc::new(BlockMatrix::new(shape, &pack, &scale, values)),
        (0..rows * columns).map(element).collect(),
    )
}

/// Checks every kernel that takes the matrix, and returns their names.
fn check(
    case: &Case,
    levels: &[u8],
    (matrix, weights): (Arc<BlockMatrix>, Vec<i16>),
) -> Vec<String> {
    let mut row = vec![0.0; case.shape.filter_len()];
    for (index, expected) in weights.chunks(row.len()).enumerate() {
        matrix.decode_row(index, &mut row);
        assert!(row.iter().zip(expected).all(|(&actual, &expected)| actual == f32::from(expected)));
    }
    let floats: Vec<f32> = levels.iter().map(|&level| f32::from(level) - 127.0).collect();
    let expected = case.reference(levels, &weights);
    let problems =
        Problem::rounded(case.shape, &matrix).into_iter().chain([case.problem(Operands::Floats)]);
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
    use Values::*;

    let (mut tested, mut random) = (BTreeSet::new(), Random(5));
    let forms = [2, 4, 8].into_iter().flat_map(|bits| {
        [Shared, Bytes, Floats, Codebook(8), Codebook(32), Codebook(127)]
            .map(|values| (bits, values))
    });
    for (bits, values) in forms.chain([(16, Codebook(127))]) {
        for [pixels, taps, channels, filters, block] in [
            [1, 1, 97, 81, 32],
            [1, 1, 40, 17, 16],
            [9, 1, 96, 33, 64],
            [2, 1, 5, 70, 5],
            [3, 2, 32, 15, 32],
        ] {
            let case = case(pixels, taps, channels, filters);
            // With the same largest magnitude in each step, rounding changes nothing.
            let (mut levels, _) = case.draw(&mut random);
            levels
                .chunks_mut(channels)
                .flat_map(|cell| cell.chunks_mut(32))
                .for_each(|step| step[0] = 0);
            let shape = BlockShape { rows: filters, columns: taps * channels, bits, block };
            tested.extend(check(&case, &levels, matrix(shape, values, Some(&mut random))));
        }
        for level in [0, 254] {
            let shape = BlockShape { rows: 2, columns: 64, bits, block: 32 };
            check(&case(2, 1, 64, 2), &[level; 128], matrix(shape, values, None));
        }
    }
    tested
}

#[test]
fn rounding_is_close_and_does_not_depend_on_the_other_rows() {
    let (mut random, [rows, columns]) = (Random(2), [20, 200]);
    let (matrix, weights) =
        matrix(BlockShape { rows, columns, bits: 4, block: 32 }, Values::Bytes, Some(&mut random));
    let mut input: Vec<f32> = (0..7 * columns).map(|_| random.float()).collect();
    input[..columns].fill(1e-42);
    (input[columns + 3], input[2 * columns + 199]) = (f32::NAN, f32::INFINITY);
    for isa in Isa::supported() {
        let (shape, epilogue) = (FilterShape::dense(rows, columns), &Epilogue::identity(rows));
        let filters = &Filters::from_blocks(isa, shape, 0.0, (Arc::clone(&matrix), true), true);
        assert_eq!(filters.method(), Method::Rounded);
        let multiply = |input: &[f32]| {
            let mut out = vec![0.0; input.len() / columns * rows];
            let axes = [input.len() / columns, 1].map(crate::Axis::pointwise);
            let conv = Convolution {
                axes,
                input: Activations::Floats(input),
                filters,
                epilogue,
                residual: None,
            };
            conv.shares(1, 0, ActivationsMut::Floats(&mut out))
                .for_each(|share| _ = conv.run(share));
            out
        };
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
