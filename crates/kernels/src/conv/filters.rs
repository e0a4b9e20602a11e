//! Choosing how a layer runs, and packing its weights for that ahead of time.

use std::cell::Cell;
use std::sync::Arc;

use super::band::Border;
use super::winograd::Winograd;
use crate::cpu::Isa;
use crate::gemm::LANES;
use crate::gemm::driver::PackedWeights;
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{AnyKernel, Method};
use crate::gemm::layout::Weights;
use crate::gemm::list::select;
use crate::gemm::problem::{Coding, FilterShape, Operands, Outputs, Problem, WeightRange};

/// A layer's weights, ready for [`Convolution`](super::Convolution) on one instruction set.
pub struct Filters {
    pub(super) isa: Isa,
    pub(super) shape: FilterShape,
    pub(super) border: Border,
    pub(super) packing: Packing,
}

pub(super) enum Packing {
    Direct(PackedWeights),
    Winograd(Winograd),
}

impl Filters {
    /// Packs float weights, for a float input that is padded with `pad`. `row(filter, out)` writes
    /// a filter's weights, in the order height, width, channel.
    pub fn from_floats(
        isa: Isa,
        shape: FilterShape,
        pad: f32,
        row: &dyn Fn(usize, &mut [f32]),
    ) -> Self {
        Self::floats_for(isa, float_kernel(isa, shape), pad, row)
    }

    pub(super) fn floats_for(
        isa: Isa,
        kernel: Arc<dyn AnyKernel>,
        pad: f32,
        row: &dyn Fn(usize, &mut [f32]),
    ) -> Self {
        let shape = kernel.layout().shape;
        // Zeros can be skipped unless they would meet an infinity, and make NaN.
        let adds_nothing = Cell::new(pad == 0.0 && shape.kernel[0] > 1);
        let checked_row = |filter, out: &mut [f32]| {
            row(filter, out);
            adds_nothing.update(|adds_nothing| {
                adds_nothing && out.iter().fold(true, |all, weight| all & weight.is_finite())
            });
        };
        let weights = PackedWeights::new(kernel, Weights::Floats(&checked_row));
        let border = Border::Floats { pad, adds_nothing: adds_nothing.get() };
        Self { isa, shape, border, packing: Packing::Direct(weights) }
    }

    /// Packs whole-number weights, `[filters, height, width, channels]`, for an input of levels.
    /// Sums are exact. `None` if the input's codes span more than a byte, or a sum could overflow.
    pub fn from_codes(
        isa: Isa,
        shape: FilterShape,
        codes: &[i8],
        input: Coding,
        outputs: Outputs,
    ) -> Option<Self> {
        assert_eq!(codes.len(), shape.filters * shape.filter_len());
        let (range, encoding) = (WeightRange::of(codes), Encoding::unsigned(input)?);
        let bound = shape.filter_len().checked_mul(range.largest * encoding.reach())?;
        let bound = i32::try_from(bound).ok()?;
        let is_one_row = outputs == Outputs::OnePixel;
        let (kernel, cycles) =
            select(isa, Problem { shape, operands: Operands::Levels(input, range), is_one_row })?;

        if kernel.method() != Method::Depthwise
            && let Some((shape, codes)) = merge_narrow_groups(shape, codes)
            && let Some(merged) = Self::from_codes(isa, shape, &codes, input, outputs)
        {
            return Some(merged);
        }
        if outputs == Outputs::ManyRows
            && let Some(problem) = Winograd::problem(shape, bound)
            && let Some((kernel, cycles_at_points)) = select(isa, problem)
            && Winograd::cycles(shape, cycles_at_points) < cycles
        {
            return Some(Self::winograd_for(isa, kernel, shape, codes, encoding));
        }
        Some(Self::codes_for(isa, kernel, codes))
    }

    pub(super) fn codes_for(isa: Isa, kernel: Arc<dyn AnyKernel>, codes: &[i8]) -> Self {
        let layout = kernel.layout();
        let row = |filter: usize, out: &mut [i16]| {
            let codes = &codes[filter * out.len()..];
            out.iter_mut().zip(codes).for_each(|(out, &code)| *out = code.into());
        };
        let border = Border::Levels(layout.encoding.expect("the kernel takes levels"));
        let weights = PackedWeights::new(kernel, Weights::Integers(&row));
        Self { isa, shape: layout.shape, border, packing: Packing::Direct(weights) }
    }

    pub(super) fn winograd_for(
        isa: Isa,
        kernel: Arc<dyn AnyKernel>,
        shape: FilterShape,
        codes: &[i8],
        encoding: Encoding,
    ) -> Self {
        let packing = Packing::Winograd(Winograd::new(&kernel, shape, codes, encoding.shift));
        Self { isa, shape, border: Border::Levels(encoding), packing }
    }

    pub(super) fn kernel(&self) -> &dyn AnyKernel {
        match &self.packing {
            Packing::Direct(weights) => &*weights.kernel,
            Packing::Winograd(winograd) => &*winograd.points[0].kernel,
        }
    }

    /// At least the magnitude of any sum.
    pub(super) fn largest_sum(&self) -> f32 {
        match self.border {
            Border::Levels(encoding) => {
                self.shape.filter_len() as f32 * encoding.reach() as f32 * -f32::from(i8::MIN)
            }
            Border::Floats { .. } => f32::INFINITY,
        }
    }

    /// Roughly the memory that packing takes for floats, which is the most for any kind of input.
    pub fn packed_bytes(isa: Isa, shape: FilterShape) -> usize {
        /// For the filter that is being packed, and for the list of steps.
        const BYTES_FOR_EACH_TAP: usize = 32;
        /// For its terms in the sums and in the epilogue.
        const BYTES_FOR_EACH_FILTER: usize = 64;

        (float_kernel(isa, shape).layout().packed_bytes())
            .saturating_add(shape.filter_len().saturating_mul(BYTES_FOR_EACH_TAP))
            .saturating_add(shape.filters.saturating_mul(BYTES_FOR_EACH_FILTER))
    }

    /// The shape of the weights, after any groups have been joined.
    pub fn shape(&self) -> FilterShape {
        self.shape
    }

    /// The family of the kernel that will run them.
    pub fn method(&self) -> Method {
        self.kernel().method()
    }

    /// The kernel's step, its tile's pixels and filters, and its target: `dot 6x64 avx512-vnni`.
    pub fn kernel_name(&self) -> String {
        let prefix = if let Packing::Winograd(_) = self.packing { "winograd-" } else { "" };
        format!("{prefix}{}", self.kernel().name())
    }

    /// The [`kernel_name`](Self::kernel_name) that float weights of this shape would get.
    pub fn float_kernel_name(isa: Isa, shape: FilterShape) -> String {
        float_kernel(isa, shape).name()
    }
}

fn float_kernel(isa: Isa, shape: FilterShape) -> Arc<dyn AnyKernel> {
    let problem = Problem { shape, operands: Operands::Floats, is_one_row: false };
    select(isa, problem).expect("every CPU has a float kernel").0
}

/// Joins neighbouring groups whose filters would leave most of a vector empty. A filter gets
/// weights of zero for the channels that it gains.
fn merge_narrow_groups(shape: FilterShape, codes: &[i8]) -> Option<(FilterShape, Vec<i8>)> {
    let FilterShape { channels, groups, .. } = shape;
    let group_filters = shape.filters / groups;
    let joined = (2..=LANES.checked_div(group_filters)?)
        .rfind(|&joined| groups.is_multiple_of(joined) && channels > 0)?;
    let mut merged = vec![0; codes.len() * joined];
    for (tap, (from, to)) in
        codes.chunks(channels).zip(merged.chunks_mut(channels * joined)).enumerate()
    {
        let group = tap / (shape.taps() * group_filters);
        to[group % joined * channels..][..channels].copy_from_slice(from);
    }
    Some((FilterShape { channels: channels * joined, groups: groups / joined, ..shape }, merged))
}

impl std::fmt::Debug for Filters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} for {}", self.shape, self.kernel_name())
    }
}
