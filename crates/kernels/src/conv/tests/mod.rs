//! Every kernel that this CPU can run, against a plain loop.

mod bytes;
mod case;
mod codes;

use std::collections::BTreeSet;

use proptest::prelude::*;

use self::case::{Case, axis, best, cases, rows, unsigned};
use super::recipe::Form;
use super::{Convolution, Filters, Recipe};
use crate::gemm::list::runnable;
use crate::gemm::problem::{Operands, WeightRange};
use crate::testing::{Random, seeded};
use crate::{
    Activation, Activations, ActivationsMut, Affine, Coding, Epilogue, FilterShape, Isa, Outputs,
    Quantizer,
};

/// The weights as a layer would pack them, and their kernel's name.
fn chosen(
    isa: Isa,
    shape: FilterShape,
    weights: &[i16],
    input: Coding,
    outputs: Outputs,
) -> Option<(Filters, String)> {
    let range = WeightRange::of(weights).measured(shape, &rows(weights));
    let recipe = Recipe::new(isa, shape, (range, None), input, outputs)?;
    Some((recipe.pack(&rows(weights), &rows(&[])), recipe.name()))
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn levels_give_exact_sums(case in cases(), seed: u64) {
        let (levels, weights) = case.draw(&mut Random(seed));
        case.check_levels(&levels, &weights);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn floats_give_the_same_sums(case in cases(), seed: u64) {
        let (levels, weights) = case.draw(&mut Random(seed));
        case.check_floats(&levels, &weights);
    }
}

/// Tiles have up to 12 pixels and 128 filters, and a step takes up to 32 channels.
#[test]
fn every_kernel_is_right_at_sizes_around_its_tile() {
    let pixels = (1..=15).chain([29]).map(|pixels| [pixels, 5, 17]);
    let channels = (1..=9).chain([31, 32, 33, 63, 64, 65]).map(|channels| [2, channels, 3]);
    let filters = [16, 32, 64, 128].into_iter().flat_map(|tile| tile - 1..=tile + 1);
    let sizes = pixels.chain(channels).chain(filters.map(|filters| [3, 2, filters]));
    let mut tested = BTreeSet::new();
    for (seed, [pixels, channels, filters]) in sizes.enumerate() {
        for (sizes, taps, levels, values) in [
            ([1, channels, filters], 2, 2, vec![-1, 1]),
            ([1, channels, filters], 2, 3, vec![-1, 0, 1]),
            ([1, channels, filters], 2, 4, vec![-2, -1, 0, 1]),
            ([filters, 1, 1], 3, 16, (-8..8).collect()),
            ([filters, 1, 1], 5, 256, (-128..=127).collect()),
        ] {
            let axes = [axis(1, 1, 1, 1, [0, 0]), axis(pixels, taps, 1, 1, [taps - 1, 0])];
            let case = Case::new(1, axes, sizes, unsigned(levels), values);
            let (levels, weights) = case.draw(&mut Random(seed as u64));
            tested.extend(case.check_levels(&levels, &weights));
            if matches!(case.coding.levels, 4 | 16) {
                tested.extend(case.check_floats(&levels, &weights));
            }
        }
    }
    for (seed, [pixels, filters]) in [[1, 15], [2, 16], [9, 17], [19, 33]].into_iter().enumerate() {
        for (block, values) in [(16, -15..16), (32, -8..8), (96, -64..64)] {
            let axes = [axis(2, 3, 1, 1, [1, 1]), axis(pixels, 2, 1, 1, [1, 0])];
            let coding = Coding { levels: 256, first: -37, gap: 1, pad: [0, -37][seed % 2] };
            let case = Case::new(1, axes, [2, 96, filters], coding, values.collect());
            let (levels, weights) = case.draw(&mut Random(seed as u64));
            tested.extend(case.check_blocks(&levels, &weights, block));
        }
    }
    tested.extend(codes::check_every_form());
    assert_eq!(tested.len(), runnable(best()).count(), "some kernel took no case: {tested:?}");
}

#[test]
fn the_largest_operands_overflow_no_partial_sum() {
    for (levels, [low, high], channels) in [
        (2, [-1, 1], 3_700),
        (3, [-1, 1], 3_700),
        (4, [-1, 1], 2_600),
        (16, [-1, 1], 600),
        (64, [-1, 1], 100),
        (16, [-2, 1], 600),
        (16, [-8, 7], 100),
        (256, [-16, 15], 90),
        (256, [-64, 64], 50),
        (256, [-65, 64], 50),
        (256, [-128, 127], 50),
    ] {
        let side = axis(3, 3, 1, 1, [0, 0]);
        let case = Case::new(1, [side; 2], [1, channels, 3], unsigned(levels), Vec::new());
        let len = case.shape.filter_len();
        let every_value = (low..=high).filter(|&weight| weight != 0 || low != -1).cycle().take(len);
        let weights: Vec<i16> = [vec![low; len], vec![high; len], every_value.collect()].concat();
        for level in [0, levels - 1] {
            case.check_levels(&vec![level as u8; len], &weights);
        }
    }
    // A depthwise layer's sums, on each side of 16 bits.
    for (levels, weight) in [(256, 14), (256, 15), (256, -128)] {
        let case =
            Case::new(1, [axis(3, 3, 1, 1, [0, 0]); 2], [2, 1, 1], unsigned(levels), Vec::new());
        case.check_levels(&[255; 18], &[weight; 18]);
    }
}

/// Small weights are summed in 16 bits for longer than large ones could be.
#[test]
fn a_run_of_large_weights_among_small_ones_overflows_nothing() {
    let side = axis(3, 3, 1, 1, [1, 1]);
    let case = Case::new(1, [side; 2], [1, 60, 2], unsigned(256), Vec::new());
    let len = case.shape.filter_len();
    for (small, large, run) in [(1, -8, 0..1), (2, 7, 200..290), (-3, -8, 490..540), (5, -8, 3..9)]
    {
        let weight = |at| if run.contains(&at) { large } else { small };
        let weights: Vec<i16> =
            (0..len).map(weight).chain((0..len).map(|at| at as i16 % 7)).collect();
        case.check_levels(&vec![255; len], &weights);
    }
}

#[test]
fn rare_large_weights_keep_a_layer_on_bytes_and_are_exact() {
    let axes = [axis(5, 3, 1, 1, [1, 1]); 2];
    let case = Case::new(1, axes, [1, 61, 70], unsigned(256), (-40..=40).collect());
    let (mut levels, mut weights) = case.draw(&mut Random(5));
    levels[..700].fill(255);
    for (at, large) in [(0, 127), (1098, -128), (9000, 65), (weights.len() - 3, -65)] {
        weights[at..at + 3].fill(large);
    }
    case.check_levels(&levels, &weights);
    let range = WeightRange::of(&weights).measured(case.shape, &rows(&weights));
    for isa in Isa::supported().into_iter().filter(|isa| isa.name() == "avx2") {
        let recipe = Recipe::new(isa, case.shape, (range, None), case.coding, Outputs::Any);
        assert!(recipe.unwrap().name().starts_with("int8-widening"));
    }
}

/// A thread's scratch outlives a layer, and a band of zeros allows the lookup kernels a long segment.
#[test]
fn a_layer_does_not_inherit_the_last_ones_segment() {
    let side = axis(3, 3, 1, 1, [0, 0]);
    let [narrow, wide] =
        [4, 256].map(|levels| Case::new(1, [side; 2], [1, 64, 2], unsigned(levels), Vec::new()));
    let len = narrow.shape.filter_len();
    narrow.check_levels(&vec![0; len], &[vec![1; len], vec![-1; len]].concat());
    wide.check_levels(&vec![255; len], &[vec![-8; len], vec![7; len]].concat());
}

#[test]
fn depthwise_windows_slide_by_any_stride_and_any_height() {
    for (height, width, stride) in
        [(3, 3, 1), (3, 3, 2), (3, 3, 3), (1, 3, 1), (4, 3, 2), (5, 5, 1), (5, 5, 2), (7, 5, 4)]
    {
        let axes = [axis(7, height, stride, 1, [1, 2]), axis(9, width, stride, 1, [1, 1])];
        let coding = Coding { levels: 256, first: -37, gap: 1, pad: 0 };
        let case = Case::new(2, axes, [70, 1, 1], coding, (-128..=127).collect());
        let (levels, weights) = case.draw(&mut Random(stride as u64));
        case.check_levels(&levels, &weights);
    }
}

#[test]
fn a_lone_row_takes_any_number_of_panels() {
    for filters in [33, 80, 200, 330, 1100] {
        let (axes, coding) =
            ([axis(1, 2, 1, 1, [1, 0]); 2], Coding { first: -37, ..unsigned(256) });
        for values in [-128..=127, -113..=142] {
            let case = Case::new(1, axes, [1, 7, filters], coding, values.collect());
            let (levels, weights) = case.draw(&mut Random(filters as u64));
            case.check_levels(&levels, &weights);
            case.check_floats(&levels, &weights);
        }
    }
}

#[test]
fn deep_layers_go_on_from_stored_sums() {
    let axes = [axis(3, 3, 1, 1, [1, 1]); 2];
    let case = Case::new(1, axes, [1, 920, 2], unsigned(4), vec![-1, 1]);
    let (levels, weights) = case.draw(&mut Random(3));
    case.check_levels(&levels, &weights);
    case.check_floats(&levels, &weights);
}

#[test]
fn padding_that_meets_an_infinite_weight_is_nan() {
    let (side, epilogue) = (axis(1, 3, 1, 1, [1, 1]), &Epilogue::identity(1));
    let shape = FilterShape { kernel: [3, 3], ..FilterShape::dense(1, 1) };
    let row =
        |_, out: &mut [f32]| out.copy_from_slice(&[f32::INFINITY, 1., 1., 1., 1., 1., 1., 1., 1.]);
    let (filters, mut out) = (&Filters::from_floats(best(), shape, 0.0, &row), [0.0]);
    let input = Activations::Floats(&[1.0]);
    let conv = Convolution { axes: [side; 2], input, filters, epilogue, residual: None };
    conv.shares(1, 0, ActivationsMut::Floats(&mut out)).for_each(|share| _ = conv.run(share));
    assert!(out[0].is_nan());
}

/// The choice rests on estimates, so this pins down only what is far from a tie.
#[test]
fn each_level_chooses_its_own_kernels() {
    for isa in Isa::supported().into_iter().filter(|isa| isa.name() != "sse2") {
        let choose = |kernel, levels, values: &[i16]| {
            let shape = FilterShape { kernel: [kernel; 2], ..FilterShape::dense(128, 96) };
            let codes: Vec<i16> =
                values.iter().copied().cycle().take(128 * shape.filter_len()).collect();
            chosen(isa, shape, &codes, unsigned(levels), Outputs::Any).unwrap()
        };
        let (low_bit, wide) = (choose(3, 4, &[-1, 1]), choose(1, 256, &[-128, 0, 3, 127]));
        let [low_bit_name, wide_name] = match isa.name() {
            "sse4.2" => ["lookup16 2x64 sse4.2", "int16 2x16 sse2"],
            "avx2" => ["lookup16 6x64 avx2", "int16 6x16 avx2"],
            "avx-vnni" => ["lookup16 6x64 avx2", "dot 6x16 avx-vnni"],
            "avx512bw" => ["lookup16 4x128 avx512bw", "int16 8x32 avx512bw"],
            "avx512-vnni" => ["lookup16 4x128 avx512bw", "dot 6x64 avx512-vnni"],
            "avx512" => ["lookup64 4x128 avx512-vbmi", "dot 6x64 avx512-vnni"],
            "neon" => ["lookup16 4x64 neon", "int16 4x16 neon"],
            "dotprod" => ["lookup16 4x64 neon", "dot 6x16 dotprod"],
            "i8mm" => ["lookup16 4x64 neon", "matrix 6x16 i8mm"],
            _ => continue,
        };
        assert_eq!([low_bit.1, wide.1], [low_bit_name, wide_name]);
        let counts_bits = matches!(isa.name(), "avx512" | "neon" | "dotprod" | "i8mm");
        assert_eq!(choose(1, 2, &[-1, 1]).1.starts_with("popcount"), counts_bits, "{isa:?}");
    }
}

#[test]
fn segments_lengthened_for_small_codes_do_not_overflow() {
    let side = axis(3, 3, 1, 1, [0, 0]);
    let case = Case::new(1, [side; 2], [1, 192, 2], unsigned(4), Vec::new());
    let len = case.shape.filter_len();
    for values in [&[-1, 1][..], &[-1, 0, 1], &[-2, -1, 0, 1]] {
        let every_value = values.iter().copied().cycle().take(len).collect();
        let weights = [vec![1; len], every_value].concat();
        // Each side of every sum at which one piece fewer fits in a byte.
        for piece_sum in [0, 1, 21, 22, 28, 29, 42, 43, 63, 64, 85, 86, 127, 128] {
            let level = |at: usize| ((piece_sum + at % 64) / 64) as u8;
            case.check_levels(&(0..len).map(level).collect::<Vec<_>>(), &weights);
        }
    }
}

#[test]
fn winograd_takes_three_or_four_rows_in_each_phase() {
    let signed = Coding { levels: 256, first: -128, gap: 1, pad: 0 };
    for (rows, stride, width, channels, filters) in [
        (3, 1, axis(55, 3, 1, 1, [1, 1]), 11, 3),
        (4, 1, axis(9, 1, 2, 1, [0, 0]), 33, 17),
        (6, 2, axis(9, 3, 1, 2, [2, 1]), 6, 2),
        (7, 2, axis(15, 7, 2, 1, [3, 3]), 3, 35),
        (8, 2, axis(4, 4, 1, 1, [0, 0]), 5, 1),
        (10, 3, axis(5, 2, 1, 1, [0, 1]), 7, 2),
    ] {
        let axes = [axis(6 * stride + rows, rows, stride, 1, [rows / 2, 1]), width];
        let case = Case::new(2, axes, [1, channels, filters], signed, (-128..=127).collect());
        let (levels, weights) = case.draw(&mut Random(rows as u64));
        assert!(!case.for_winograd(&weights)[0].is_empty(), "{case:?}");
        case.check_levels(&levels, &weights);
    }
}

#[test]
fn winograd_is_exact_up_to_the_largest_sums_that_it_takes() {
    let axes = [axis(7, 4, 1, 1, [0, 0]), axis(1, 1, 1, 1, [0, 0])];
    for (channels, is_taken) in [(2056, true), (2057, false)] {
        let case = Case::new(1, axes, [1, channels, 2], unsigned(256), Vec::new());
        let weights = [vec![-128; 4 * channels], vec![127; 4 * channels]].concat();
        assert_eq!(!case.for_winograd(&weights)[0].is_empty(), is_taken);
        for rows in [[255; 7], [255, 0, 255, 0, 255, 0, 255], [0, 0, 255, 255, 0, 0, 255]] {
            case.check_levels(&rows.map(|level| vec![level; channels]).concat(), &weights);
        }
    }
}

#[test]
fn winograd_on_bytes_covers_odd_and_even_images() {
    let signed = Coding { levels: 16, first: -8, gap: 1, pad: 0 };
    for ([height, width], pad, [channels, filters], coding, largest) in [
        ([1, 1], 1, [3, 2], unsigned(64), 14),
        ([4, 7], 0, [64, 17], unsigned(16), 8),
        ([13, 12], 1, [5, 3], signed, 7),
        ([3, 2], 1, [70, 67], Coding { levels: 2, first: -1, gap: 2, pad: 0 }, 20),
        ([60, 9], 1, [2, 1], unsigned(49), 1),
    ] {
        let axes = [height, width].map(|size| axis(size, 3, 1, 1, [pad; 2]));
        let values = (-largest..=largest).chain([0; 60]).collect();
        let case = Case::new(2, axes, [1, channels, filters], coding, values);
        let (levels, weights) = case.draw(&mut Random(height as u64));
        assert!(coding.levels == 64 || !case.for_winograd(&weights)[1].is_empty(), "{case:?}");
        case.check_levels(&levels, &weights);
    }
}

/// Whether some kernel multiplies any bytes as they are.
fn takes_any_bytes() -> bool {
    !matches!(best().name(), "sse2" | "sse4.2" | "neon")
}

#[test]
fn winograd_on_bytes_is_exact_at_the_ends_of_a_byte() {
    let axes = [axis(4, 3, 1, 1, [0, 0]); 2];
    for (levels, largest, fits) in [(64, 14, true), (65, 14, false), (64, 15, false)] {
        let case = Case::new(1, axes, [1, 40, 3], unsigned(levels), Vec::new());
        let sign = |at: usize| if (at / 40).is_multiple_of(2) { largest } else { -largest };
        let weights =
            [vec![largest; 360], vec![-largest; 360], (0..360).map(sign).collect()].concat();
        assert_eq!(!case.for_winograd(&weights)[1].is_empty(), fits && takes_any_bytes());
        for pattern in [0xffff, 0, 0x0660, 0xa5a5, 0x5a5a, 0x0505] {
            let level = |at: usize| ((pattern >> (at / 40) & 1) * (levels - 1)) as u8;
            case.check_levels(&Vec::from_iter((0..16 * 40).map(level)), &weights);
        }
    }
}

#[test]
fn an_image_of_several_bands_has_no_seams() {
    let axes = [axis(90, 3, 1, 1, [1, 1]), axis(22, 1, 1, 1, [0, 0])];
    let case = Case::new(1, axes, [1, 64, 2], unsigned(4), vec![-1, 1]);
    let (levels, weights) = case.draw(&mut Random(1));
    let expected = case.reference(&levels, &weights);
    let operands = Operands::Levels(case.coding, WeightRange::of(&weights));
    // Tables take the most room, so they get the most bands.
    let recipes = case.recipes(Form::Plain, case.problem(operands));
    let recipe = recipes.max_by_key(|recipe| recipe.kernel.layout().pixel_bytes()).unwrap();
    case.check(Activations::Levels(&levels), &recipe.pack(&rows(&weights), &rows(&[])), &expected);
}

#[test]
fn a_matrix_is_packed_from_either_order() {
    let case =
        Case::new(1, [axis(7, 1, 1, 1, [0, 0]); 2], [1, 9, 70], unsigned(16), (-8..8).collect());
    let (levels, weights) = case.draw(&mut Random(1));
    let floats: Vec<f32> = levels.iter().copied().map(f32::from).collect();
    for strides in [[9, 1], [1, 70], [2, 200]] {
        let mut matrix = vec![f32::NAN; 2000];
        for (at, &weight) in weights.iter().enumerate() {
            matrix[at / 9 * strides[0] + at % 9 * strides[1]] = weight.into();
        }
        for isa in Isa::supported() {
            let mut filters = Filters::from_matrix(isa, case.shape, &[7.0; 630], [9, 1]);
            filters.refill(&matrix, strides);
            case.check(Activations::Floats(&floats), &filters, &case.reference(&levels, &weights));
        }
    }
}

#[test]
fn sums_that_could_overflow_are_declined() {
    let shape = FilterShape::dense(1, 70_000);
    assert!(chosen(best(), shape, &vec![-128; 70_000], unsigned(256), Outputs::Any).is_none());
    let wider_than_a_byte = Coding { levels: 256, first: 1, gap: 1, pad: 0 };
    assert!(
        chosen(best(), FilterShape::dense(1, 1), &[1], wider_than_a_byte, Outputs::Any).is_none()
    );
}

#[test]
fn the_sums_and_any_residual_meet_the_thresholds() {
    let axes = [axis(5, 3, 1, 1, [1, 1]); 2];
    let case = Case::new(2, axes, [2, 8, 21], unsigned(4), vec![-1, 1]);
    check_epilogue(&case, Outputs::Any, 4.0, 3);
    let case = Case::new(2, axes, [1, 12, 21], unsigned(256), (-128..=127).collect());
    check_epilogue(&case, Outputs::Image([99; 2]), 2e4, 3);
    let case = Case::new(2, axes, [1, 96, 70], unsigned(16), (-3..=3).collect());
    check_epilogue(&case, Outputs::Image([99; 2]), 200.0, 15);
    for (steps, gap) in [(1, 9.0), (15, 9.0), (255, 0.3)] {
        let case = Case::new(9, axes, [1, 2, 64 + 32 + 16 + 3], unsigned(16), (-8..8).collect());
        check_epilogue(&case, Outputs::Any, gap, steps);
    }
}

#[test]
fn a_steep_quantizer_saturates_on_the_largest_sums() {
    let (channels, side) = (4000, axis(1, 1, 1, 1, [0, 0]));
    let (shape, input) = (FilterShape::dense(2, channels), &vec![255; channels]);
    let weights = [vec![127; channels], vec![-128; channels]].concat();
    // With the steeper scale, the line through the thresholds leaves 32 bits.
    for scale in [1.0, 64.0] {
        let terms = [Affine { scale, ..Affine::IDENTITY }; 2];
        let quantizer = Quantizer::new(&[[0.5, 1.5, 2.5]; 2]);
        let epilogue = &Epilogue::new(&terms, Activation::Quantize(quantizer));
        for isa in Isa::supported() {
            let filters = &chosen(isa, shape, &weights, unsigned(256), Outputs::Any).unwrap().0;
            let (input, mut out) = (Activations::Levels(input), [9; 2]);
            let conv = Convolution { axes: [side; 2], input, filters, epilogue, residual: None };
            conv.shares(1, 0, ActivationsMut::Levels(&mut out))
                .for_each(|share| _ = conv.run(share));
            assert_eq!(out, [3, 0], "{isa:?}");
        }
    }
}

fn check_epilogue(case: &Case, outputs: Outputs, gap: f32, steps: usize) {
    let mut random = Random(2);
    let (levels, weights) = case.draw(&mut random);
    let (sums, channels) = (case.reference(&levels, &weights), case.shape.filters);
    let skip: Vec<u8> = sums.iter().map(|_| random.below(256) as u8).collect();
    let skip_floats: Vec<f32> = skip.iter().map(|&level| f32::from(level)).collect();
    let mut draw = |_| Affine {
        scale: random.float(),
        bias: random.float(),
        residual_scale: random.float() * gap / 128.0,
    };
    let terms: Vec<Affine> = (0..channels).map(&mut draw).collect();
    let thresholds: Vec<f32> =
        (0..steps).map(|step| (step as f32 - (steps / 2) as f32) * gap).collect();
    let level = |at: usize, skip: f32| {
        let Affine { scale, bias, residual_scale } = terms[at % channels];
        let v = sums[at] * scale + bias + skip * residual_scale;
        thresholds.partition_point(|&threshold| v >= threshold) as u8
    };

    let epilogue =
        &Epilogue::new(&terms, Activation::Quantize(Quantizer::new(&vec![&thresholds; channels])));
    for residual in
        [Some(Activations::Levels(&skip)), Some(Activations::Floats(&skip_floats)), None]
    {
        let expected = |at| level(at, residual.map_or(0.0, |_| skip_floats[at]));
        let expected: Vec<u8> = (0..sums.len()).map(expected).collect();
        for isa in Isa::supported() {
            let filters = &chosen(isa, case.shape, &weights, case.coding, outputs).unwrap().0;
            let input = Activations::Levels(&levels);
            let conv = Convolution { axes: case.axes, input, filters, epilogue, residual };
            let mut actual = vec![9; expected.len()];
            let (head, tail) = actual.split_at_mut(channels);
            // One pixel is cut by filters, and the others mostly by pixels.
            for (first, out) in [(0, head), (1, tail)] {
                assert!(
                    conv.shares(3, first, ActivationsMut::Levels(out))
                        .all(|share| !conv.run(share))
                );
            }
            assert_eq!(actual, expected, "{isa:?}");
        }
    }
}

#[test]
fn integer_sums_are_kept_whole_with_their_offsets() {
    let (shape, offsets) = (FilterShape::dense(19, 600), (0..19).map(|filter| 7 * filter - 60));
    let weights: Vec<i16> = (0..19 * 600).map(|at| 127 - at / 600).collect();
    let epilogue = &Epilogue::new(&[Affine::IDENTITY; 19], Activation::KeepInteger)
        .with_offsets(offsets.clone());
    for isa in Isa::supported() {
        let (filters, _) = &chosen(isa, shape, &weights, unsigned(256), Outputs::Any).unwrap();
        let (axes, input) = ([axis(1, 1, 1, 1, [0, 0]); 2], Activations::Levels(&[255; 600]));
        let (conv, mut out) =
            (Convolution { axes, input, filters, epilogue, residual: None }, [0; 19]);
        conv.shares(1, 0, ActivationsMut::Integers(&mut out)).for_each(|share| _ = conv.run(share));
        let expected =
            (0..).zip(offsets.clone()).map(|(filter, offset)| 255 * 600 * (127 - filter) + offset);
        assert!(out.into_iter().eq(expected), "{isa:?}");
    }
}
