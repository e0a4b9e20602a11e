//! A convolution to test: its operands, its sums by a plain loop, and every kernel's against those.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;

use crate::conv::recipe::Form;
use crate::conv::winograd::bytes::OnBytes;
use crate::conv::winograd::words::OnWords;
use crate::conv::{Convolution, Filters, Recipe};
use crate::gemm::encoding::Encoding;
use crate::gemm::list::candidates;
use crate::gemm::problem::{Operands, Problem, WeightRange};
use crate::testing::Random;
use crate::{
    Activations, ActivationsMut, Axis, Coding, Epilogue, FilterShape, Isa, Method, Outputs,
};

pub(super) fn best() -> Isa {
    Isa::best(None).unwrap()
}

pub(super) fn rows<T: Copy>(values: &[T]) -> impl Fn(usize, &mut [T]) {
    |filter, out| out.copy_from_slice(&values[filter * out.len()..][..out.len()])
}

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub images: usize,
    pub axes: [Axis; 2],
    pub shape: FilterShape,
    pub coding: Coding,
    pub weight_values: Vec<i16>,
}

impl Case {
    pub(super) fn new(
        images: usize,
        axes: [Axis; 2],
        [groups, channels, filters]: [usize; 3],
        coding: Coding,
        weight_values: Vec<i16>,
    ) -> Self {
        let (kernel, is_dilated) = (axes.map(|axis| axis.kernel), axes[1].dilation > 1);
        let (filters, stride) = (groups * filters, axes.map(|axis| axis.stride));
        let shape = FilterShape { filters, kernel, channels, groups, stride, is_dilated };
        Self { images, axes, shape, coding, weight_values }
    }

    pub(super) fn draw(&self, random: &mut Random) -> (Vec<u8>, Vec<i16>) {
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

    pub(super) fn reference(&self, levels: &[u8], weights: &[i16]) -> Vec<f32> {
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

    /// Checks the sums, computed in two calls, of which the second is cut for several threads.
    pub(super) fn check(&self, input: Activations, filters: &Filters, expected: &[f32]) {
        let epilogue = &Epilogue::identity(self.shape.filters);
        let conv = Convolution { axes: self.axes, input, filters, epilogue, residual: None };
        let mut actual = vec![f32::NAN; expected.len()];
        let cut = expected.len() / self.shape.filters / 7;
        let (head, tail) = actual.split_at_mut(cut * self.shape.filters);
        for (threads, first, out) in [(1, 0, head), (3, cut, tail)] {
            if !out.is_empty() {
                let shares = conv.shares(threads, first, ActivationsMut::Floats(out));
                assert!(shares.map(|share| assert!(!conv.run(share))).count() <= threads);
            }
        }
        assert!(actual == expected, "{filters:?}, {self:?}");
    }

    /// A recipe of this `form` for each kernel that takes the problem.
    pub(super) fn recipes(
        &self,
        form: Form,
        problem: Problem,
    ) -> impl Iterator<Item = Recipe> + use<> {
        let (isa, shape) = (best(), self.shape);
        candidates(isa, problem).map(move |kernel| Recipe {
            isa,
            shape,
            joined: 1,
            form,
            kernel,
            cycles: 0.0,
        })
    }

    pub(super) fn problem(&self, operands: Operands) -> Problem {
        Problem { shape: self.shape, operands, is_one_row: false }
    }

    /// The recipes for Winograd's method, on words and on bytes.
    pub(super) fn for_winograd(&self, weights: &[i16]) -> [Vec<Recipe>; 2] {
        let range = WeightRange::of(weights).measured(self.shape, &rows(weights));
        let encoding = Encoding::unsigned(self.coding).unwrap();
        let bound = (self.shape.filter_len() * range.largest * encoding.span) as i32;
        let applies = |_: &Problem| self.axes[0].dilation == 1 && range.fits_bytes;
        let on_words =
            OnWords::problem(self.shape, [usize::MAX; 2], bound).filter(applies).into_iter();
        let on_bytes =
            OnBytes::problem(self.shape, range, encoding, bound).filter(applies).into_iter();
        let on_bytes =
            on_bytes.flat_map(|problem| self.recipes(Form::OnBytes(encoding, problem), problem));
        [
            on_words.flat_map(|problem| self.recipes(Form::OnWords(encoding), problem)).collect(),
            on_bytes.filter(|recipe| OnBytes::suits(&*recipe.kernel)).collect(),
        ]
    }

    /// Checks every kernel that takes these levels, and what a layer would choose. Returns their names.
    pub(super) fn check_levels(&self, levels: &[u8], weights: &[i16]) -> BTreeSet<String> {
        let range = WeightRange::of(weights).measured(self.shape, &rows(weights));
        let with_range = |range| self.problem(Operands::Levels(self.coding, range));
        let centred = (self.recipes(Form::Centred, with_range(range.centred())))
            .filter(|recipe| !range.fits_bytes && recipe.method() == Method::Integer);
        let chosen = [Outputs::Any, Outputs::OnePixel].map(|outputs| {
            Recipe::new(best(), self.shape, (range, None), self.coding, outputs).unwrap()
        });
        let expected = self.reference(levels, weights);
        let check = |recipe: Recipe| {
            self.check(
                Activations::Levels(levels),
                &recipe.pack(&rows(weights), &rows(&[])),
                &expected,
            );
            recipe.name()
        };
        let plain = self.recipes(Form::Plain, with_range(range));
        plain
            .chain(centred)
            .chain(self.for_winograd(weights).concat())
            .chain(chosen)
            .map(check)
            .collect()
    }

    /// The same with a scale for each `block`. The scales are small whole numbers, so no sum rounds.
    pub(super) fn check_blocks(
        &self,
        levels: &[u8],
        weights: &[i16],
        block: usize,
    ) -> BTreeSet<String> {
        let scale = |index: usize| [1, -2, 3, 0, 2][index % 5];
        let scaled: Vec<i16> =
            (0..weights.len()).map(|at| weights[at] * scale(at / block)).collect();
        let scales: Vec<f32> =
            (0..weights.len() / block).map(|index| scale(index).into()).collect();
        let expected = self.reference(levels, &scaled);
        let check = |recipe: Recipe| {
            self.check(
                Activations::Levels(levels),
                &recipe.pack(&rows(weights), &rows(&scales)),
                &expected,
            );
            recipe.name()
        };
        let operands = Operands::Blocks(self.coding, WeightRange::of(weights), block);
        self.recipes(Form::Blocks, self.problem(operands)).map(check).collect()
    }

    /// The same for floats. They are small whole numbers, so no order of summation rounds.
    pub(super) fn check_floats(&self, levels: &[u8], weights: &[i16]) -> BTreeSet<String> {
        let floats: Vec<f32> = levels.iter().map(|&level| self.code(level) as f32).collect();
        let row = |filter: usize, out: &mut [f32]| {
            let weights = &weights[filter * out.len()..];
            out.iter_mut().zip(weights).for_each(|(out, &weight)| *out = weight.into());
        };
        let expected = self.reference(levels, weights);
        candidates(
            best(),
            Problem { shape: self.shape, operands: Operands::Floats, is_one_row: false },
        )
        .map(|kernel| Filters::floats_for(best(), kernel, self.coding.pad as f32, &row))
        .inspect(|filters| self.check(Activations::Floats(&floats), filters, &expected))
        .map(|filters| filters.kernel().name())
        .collect()
    }
}

pub(super) fn axis(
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

pub(super) fn unsigned(levels: usize) -> Coding {
    Coding { levels, first: 0, gap: 1, pad: 0 }
}

pub(super) fn cases() -> impl Strategy<Value = Case> {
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
        Coding { levels: 256, first: -37, gap: 1, pad: 0 },
        Coding { levels: 3, first: 200, gap: -2, pad: 200 },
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
        (-113..=142).collect(),
        (-255..=0).collect(),
    ]);
    (1..3usize, [any_axis(), any_axis()], sizes, coding, weights).prop_map(
        |(images, axes, sizes, coding, weights)| Case::new(images, axes, sizes, coding, weights),
    )
}
