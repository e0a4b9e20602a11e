//! Every method, at every instruction set, against a plain loop.

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::testing::{Random, seeded};
use crate::{Activation, Staircase};

#[derive(Clone, Debug)]
struct Case {
    images: usize,
    axes: [Axis; 2],
    shape: FilterShape,
    coding: Coding,
    weight_values: Vec<i8>,
}

impl Case {
    fn new(
        images: usize,
        axes: [Axis; 2],
        [groups, channels, filters]: [usize; 3],
        coding: Coding,
        weight_values: Vec<i8>,
    ) -> Self {
        let (kernel, is_dilated) = (axes.map(|axis| axis.kernel), axes[1].dilation > 1);
        let shape = FilterShape { filters: groups * filters, kernel, channels, groups, is_dilated };
        Self { images, axes, shape, coding, weight_values }
    }

    fn draw(&self, random: &mut Random) -> (Vec<u8>, Vec<i8>) {
        let inputs = self.images
            * self.axes[0].input
            * self.axes[1].input
            * self.shape.channels
            * self.shape.groups;
        let levels = (0..inputs).map(|_| random.below(self.coding.levels) as u8).collect();
        let weight = |_| self.weight_values[random.below(self.weight_values.len())];
        (levels, (0..self.shape.filters * self.shape.filter_len()).map(weight).collect())
    }

    fn code(&self, level: u8) -> i32 {
        self.coding.first + self.coding.gap * i32::from(level)
    }

    fn reference(&self, levels: &[u8], weights: &[i8]) -> Vec<f32> {
        let ([height, width], FilterShape { filters, channels, groups, .. }) =
            (self.axes, self.shape);
        let element = |axis: Axis, position: usize, tap: usize| {
            (position * axis.stride + tap * axis.dilation)
                .checked_sub(axis.pad_before)
                .filter(|&at| at < axis.input)
        };
        let sum = |at: usize| {
            let (pixel, filter) = (at / filters, at % filters);
            let (image, y, x) = (
                pixel / width.output / height.output,
                pixel / width.output % height.output,
                pixel % width.output,
            );
            let mut sum = 0;
            for tap in 0..height.kernel * width.kernel {
                let inside = element(height, y, tap / width.kernel).zip(element(
                    width,
                    x,
                    tap % width.kernel,
                ));
                let start = inside.map(|(y, x)| {
                    (((image * height.input + y) * width.input + x) * groups
                        + filter / (filters / groups))
                        * channels
                });
                for channel in 0..channels {
                    let code =
                        start.map_or(self.coding.pad, |start| self.code(levels[start + channel]));
                    sum += code
                        * i32::from(
                            weights[filter * self.shape.filter_len() + tap * channels + channel],
                        );
                }
            }
            sum as f32
        };
        (0..self.images * height.output * width.output * filters).map(sum).collect()
    }

    /// Checks the sums, computed in two parts as two threads would.
    fn check(&self, input: Activations, filters: &Filters, expected: &[f32]) {
        let stage = OutputStage::new(&vec![[1.0, 0.0, 0.0]; self.shape.filters], Activation::NONE);
        let conv = Convolution { axes: self.axes, input, filters, stage: &stage, residual: None };
        for isa in Isa::supported() {
            let mut actual = vec![f32::NAN; expected.len()];
            let cut = expected.len() / self.shape.filters / 3;
            let (head, tail) = actual.split_at_mut(cut * self.shape.filters);
            conv.run(isa, 0, ActivationsMut::Floats(head));
            conv.run(isa, cut, ActivationsMut::Floats(tail));
            assert!(actual == expected, "{isa:?}, {filters:?}, {self:?}");
        }
    }

    fn for_winograd(&self, weights: &[i8]) -> Option<Filters> {
        let outputs = Outputs::of(99, self.axes.map(|axis| Axis { output: 99, ..axis }));
        let filters = Filters::from_codes(self.shape, weights, self.coding, outputs)?;
        filters.at_points.is_some().then_some(filters)
    }

    fn check_levels(&self, levels: &[u8], weights: &[i8]) -> Method {
        let pack =
            |outputs| Filters::from_codes(self.shape, weights, self.coding, outputs).unwrap();
        let (plain, expected) = (pack(Outputs::Any), self.reference(levels, weights));
        let method = plain.method();
        self.check(Activations::Levels(levels), &plain, &expected);
        let paired = plain.paired();
        if paired.is_paired {
            self.check(Activations::Levels(levels), &paired, &expected);
        }
        if let Some(filters) = self.for_winograd(weights) {
            self.check(Activations::Levels(levels), &filters, &expected);
        }
        method
    }
}

fn axis(
    input: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    [pad_before, pad_after]: [usize; 2],
) -> Axis {
    let extent = (kernel - 1) * dilation + 1;
    let input = input.max(extent.saturating_sub(pad_before + pad_after));
    let output = (pad_before + input + pad_after - extent) / stride + 1;
    Axis { input, output, kernel, stride, dilation, pad_before, pad_after }
}

fn unsigned(levels: usize) -> Coding {
    Coding { levels, first: 0, gap: 1, pad: 0 }
}

fn cases() -> impl Strategy<Value = Case> {
    let any_axis = || {
        let settings = (
            1..8usize,
            1..4usize,
            select(vec![1, 1, 2, 3]),
            select(vec![1, 1, 2]),
            prop_oneof![Just([0, 0]), [0..3usize, 0..3usize]],
        );
        settings.prop_map(|(input, kernel, stride, dilation, pads)| {
            axis(input, kernel, stride, dilation, pads)
        })
    };
    let channels = select(vec![0, 1, 2, 3, 4, 5, 7, 16, 33, 64]);
    let sizes = prop_oneof![
        4 => [select(vec![1, 1, 1, 2, 3]), channels, select(vec![1, 7, 16, 17, 64, 67])],
        1 => select(vec![[2, 1, 1], [16, 1, 1], [70, 1, 1], [16, 1, 2], [12, 3, 4]]),
    ];
    let coding = select(vec![
        unsigned(2),
        unsigned(4),
        unsigned(16),
        unsigned(256),
        Coding { levels: 2, first: -1, gap: 2, pad: 0 },
        Coding { levels: 2, first: -1, gap: 2, pad: -1 },
        Coding { levels: 3, first: -1, gap: 1, pad: 0 },
        Coding { levels: 4, first: -2, gap: 1, pad: 0 },
        Coding { levels: 4, first: 3, gap: -1, pad: 0 },
        Coding { levels: 4, first: 2, gap: 1, pad: 0 },
        Coding { levels: 256, first: -128, gap: 1, pad: 0 },
    ]);
    let weights = select(vec![
        vec![-1, 1],
        vec![0, 1],
        vec![1],
        vec![-1, 0, 1],
        vec![-2, -1, 0, 1],
        vec![-3, -1, 1, 3],
        (-8..8).collect(),
        (-128..=127).collect(),
    ]);
    (1..3usize, [any_axis(), any_axis()], sizes, coding, weights).prop_map(
        |(images, axes, sizes, coding, weights)| Case::new(images, axes, sizes, coding, weights),
    )
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn levels_give_exact_sums(case in cases(), seed: u64) {
        let (levels, weights) = case.draw(&mut Random(seed));
        case.check_levels(&levels, &weights);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    /// The operands are small whole numbers, so no order of summation rounds.
    #[test]
    fn floats_give_the_same_sums(case in cases(), seed: u64) {
        let (levels, weights) = case.draw(&mut Random(seed));
        let floats: Vec<f32> = levels.iter().map(|&level| case.code(level) as f32).collect();
        let weight = |filter, index| f32::from(weights[filter * case.shape.filter_len() + index]);
        let filters = Filters::from_floats(case.shape, case.coding.pad as f32, weight);
        case.check(Activations::Floats(&floats), &filters, &case.reference(&levels, &weights));
    }
}

#[test]
fn the_largest_operands_overflow_no_partial_sum() {
    for (levels, [low, high], channels, method) in [
        (4, [-1, 1], 23_000, Method::Lookup),
        (4, [-1, 1], 2_600, Method::Lookup),
        (16, [-1, 1], 600, Method::Lookup),
        (16, [-2, 1], 600, Method::Lookup),
        (16, [-8, 7], 600, Method::Integer),
        (256, [-16, 15], 90, Method::Integer),
        (256, [-128, 127], 50, Method::Integer),
    ] {
        let side = axis(3, 3, 1, 1, [0, 0]);
        let case = Case::new(1, [side; 2], [1, channels, 3], unsigned(levels), Vec::new());
        let len = case.shape.filter_len();
        let every_value = (low..=high).filter(|&weight| weight != 0 || low != -1).cycle().take(len);
        let weights: Vec<i8> = [vec![low; len], vec![high; len], every_value.collect()].concat();
        assert_eq!(case.check_levels(&vec![(levels - 1) as u8; len], &weights), method);
    }
}

#[test]
fn bursts_lengthened_for_small_codes_do_not_overflow() {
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
        assert!(case.for_winograd(&weights).is_some(), "{case:?}");
        case.check_levels(&levels, &weights);
    }
}

#[test]
fn winograd_is_exact_up_to_the_largest_sums_that_it_takes() {
    let axes = [axis(7, 4, 1, 1, [0, 0]), axis(1, 1, 1, 1, [0, 0])];
    for (channels, is_taken) in [(2056, true), (2057, false)] {
        let case = Case::new(1, axes, [1, channels, 2], unsigned(256), Vec::new());
        let weights = [vec![-128; 4 * channels], vec![127; 4 * channels]].concat();
        assert_eq!(case.for_winograd(&weights).is_some(), is_taken);
        for rows in [[255; 7], [255, 0, 255, 0, 255, 0, 255], [0, 0, 255, 255, 0, 0, 255]] {
            case.check_levels(&rows.map(|level| vec![level; channels]).concat(), &weights);
        }
    }
}

#[test]
fn an_image_of_several_bands_has_no_seams() {
    let case = Case::new(
        1,
        [axis(70, 3, 1, 1, [1, 1]), axis(24, 3, 1, 1, [1, 1])],
        [1, 64, 2],
        unsigned(4),
        vec![-1, 1],
    );
    let (levels, weights) = case.draw(&mut Random(1));
    assert_eq!(case.check_levels(&levels, &weights), Method::Lookup);
}

#[test]
fn sums_that_could_overflow_are_declined() {
    let shape = FilterShape::dense(1, 70_000);
    assert!(Filters::from_codes(shape, &vec![-128; 70_000], unsigned(256), Outputs::Any).is_none());
    let wider_than_a_byte = Coding { levels: 256, first: 1, gap: 1, pad: 0 };
    assert!(
        Filters::from_codes(FilterShape::dense(1, 1), &[1], wider_than_a_byte, Outputs::Any)
            .is_none()
    );
}

#[test]
fn the_sums_and_any_residual_meet_the_thresholds() {
    let axes = [axis(5, 3, 1, 1, [1, 1]); 2];
    let case = Case::new(2, axes, [2, 8, 21], unsigned(4), vec![-1, 1]);
    check_output_stage(&case, Outputs::Any, 4.0);
    let case = Case::new(2, axes, [1, 12, 21], unsigned(256), (-128..=127).collect());
    check_output_stage(&case, Outputs::ManyRows { stride: 1 }, 2e4);
}

fn check_output_stage(case: &Case, outputs: Outputs, gap: f32) {
    let mut random = Random(2);
    let (levels, weights) = case.draw(&mut random);
    let (sums, channels) = (case.reference(&levels, &weights), case.shape.filters);
    let skip: Vec<u8> = sums.iter().map(|_| random.below(256) as u8).collect();
    let skip_floats: Vec<f32> = skip.iter().map(|&level| f32::from(level)).collect();
    let terms: Vec<[f32; 3]> = (0..channels)
        .map(|_| [random.float(), random.float(), random.float() * gap / 128.0])
        .collect();
    let thresholds = [-gap, 0.0, gap];
    let level = |at: usize, skip: f32| {
        let [scale, bias, residual_scale] = terms[at % channels];
        let v = sums[at] * scale + bias + skip * residual_scale;
        thresholds.iter().filter(|&&threshold| v >= threshold).count() as u8
    };

    let stage =
        OutputStage::new(&terms, Activation::Quantize(Staircase::new(&vec![thresholds; channels])));
    let filters = Filters::from_codes(case.shape, &weights, case.coding, outputs).unwrap();
    for isa in Isa::supported() {
        for residual in
            [Some(Activations::Levels(&skip)), Some(Activations::Floats(&skip_floats)), None]
        {
            let expected = |at| level(at, residual.map_or(0.0, |_| skip_floats[at]));
            let expected: Vec<u8> = (0..sums.len()).map(expected).collect();
            let conv = Convolution {
                axes: case.axes,
                input: Activations::Levels(&levels),
                filters: &filters,
                stage: &stage,
                residual,
            };
            let mut actual = vec![9; expected.len()];
            let (head, tail) = actual.split_at_mut(7 * channels);
            assert!(
                !conv.run(isa, 0, ActivationsMut::Levels(head))
                    && !conv.run(isa, 7, ActivationsMut::Levels(tail))
            );
            assert_eq!(actual, expected, "{isa:?}");
        }
    }
}
