//! A layer's weights, packed for their kernel.

use std::cell::Cell;
use std::sync::Arc;

use super::band::Border;
use super::winograd::bytes::OnBytes;
use super::winograd::words::OnWords;
use crate::cpu::Isa;
use crate::gemm::byte_matrix::ByteMatrix;
use crate::gemm::kernel::{AnyKernel, Method};
use crate::gemm::layout::Weights;
use crate::gemm::list::select;
use crate::gemm::packed::PackedWeights;
use crate::gemm::problem::{FilterShape, Operands, Problem};
use crate::quant::QuantMatrix;

/// A layer's weights, ready for [`Convolution`](super::Convolution) on one instruction set.
pub struct Filters {
    pub(super) isa: Isa,
    pub(super) shape: FilterShape,
    pub(super) border: Border,
    pub(super) packing: Packing,
}

pub(super) enum Packing {
    Direct(PackedWeights),
    /// For Winograd's method, in 16 bits.
    OnWords(OnWords),
    /// The same, in 8 bits.
    OnBytes(OnBytes),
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

    /// Packs the float weights of a dense layer, where that of a filter and a channel is at
    /// `filter * strides[0] + channel * strides[1]`.
    pub fn from_matrix(isa: Isa, shape: FilterShape, values: &[f32], strides: [usize; 2]) -> Self {
        let weights =
            PackedWeights::new(float_kernel(isa, shape), Weights::Matrix(values, strides));
        let border = Border::Floats { pad: 0.0, adds_nothing: false };
        Self { isa, shape, border, packing: Packing::Direct(weights) }
    }

    /// Takes weights of one group that stay as codes, and [suit the kernels](QuantMatrix::suits_kernels),
    /// for a float input that is padded with `pad`. With a `span`, the input is rounded to 8 bits with a
    /// scale for so many channels, if the weights allow. That is a power of two from 16 to 256.
    pub fn from_codes(
        isa: Isa,
        shape: FilterShape,
        pad: f32,
        matrix: Arc<QuantMatrix>,
        span: Option<usize>,
    ) -> Self {
        let rounded = span.and_then(|span| select(isa, Problem::rounded(shape, &matrix, span)?));
        let kernel = rounded.map_or_else(|| float_kernel(isa, shape), |(kernel, _)| kernel);
        let adds_nothing = matrix.bound().is_finite() && pad == 0.0 && shape.kernel[0] > 1;
        let packing = Packing::Direct(PackedWeights::of_codes(kernel, matrix));
        Self { isa, shape, border: Border::Floats { pad, adds_nothing }, packing }
    }

    /// Whether [`Self::from_codes`] would round the input.
    pub fn can_round(isa: Isa, shape: FilterShape, matrix: &QuantMatrix, span: usize) -> bool {
        Problem::rounded(shape, matrix, span).and_then(|problem| select(isa, problem)).is_some()
    }

    /// Replaces weights from [`Self::from_matrix`] by others of their shape, without allocating.
    pub fn refill(&mut self, values: &[f32], strides: [usize; 2]) {
        let Packing::Direct(weights) = &mut self.packing else {
            panic!("the weights are not a matrix")
        };
        weights.refill(values, strides);
    }

    /// Room for the weights of a dense layer that [`Self::refill_bytes`] gives, for an input of any bytes.
    pub fn for_bytes(isa: Isa, shape: FilterShape) -> Self {
        let weights = PackedWeights::for_bytes(isa, shape);
        let border = Border::Levels(weights.layout.encoding.expect("the kernel takes levels"));
        Self { isa, shape, border, packing: Packing::Direct(weights) }
    }

    /// Packs a matrix into the room from [`Self::for_bytes`], for an input with this zero point.
    pub fn refill_bytes(&mut self, matrix: ByteMatrix, input_zero: u8) {
        let Packing::Direct(weights) = &mut self.packing else {
            panic!("the weights are not a matrix")
        };
        weights.refill_bytes(self.isa, matrix, input_zero);
    }

    pub(super) fn kernel(&self) -> &dyn AnyKernel {
        match &self.packing {
            Packing::Direct(weights) => &*weights.kernel,
            Packing::OnWords(winograd) => &*winograd.points[0].kernel,
            Packing::OnBytes(winograd) => &*winograd.kernel,
        }
    }

    /// At least the magnitude of any sum of integers.
    pub(super) fn largest_sum(&self) -> f32 {
        match self.border {
            Border::Levels(encoding) => {
                self.shape.filter_len() as f32 * encoding.reach() as f32 * f32::from(u8::MAX)
            }
            Border::Floats { .. } => f32::INFINITY,
        }
    }

    /// Roughly the memory that packing takes for floats.
    pub fn packed_bytes(isa: Isa, shape: FilterShape) -> usize {
        packed_bytes(&*float_kernel(isa, shape))
    }

    /// Roughly the cycles that one output pixel takes in float.
    pub fn float_cycles(isa: Isa, shape: FilterShape) -> f32 {
        float_kernel(isa, shape).cycles().multiply
    }

    /// The shape of the weights, after any groups have been joined.
    pub fn shape(&self) -> FilterShape {
        self.shape
    }

    /// Whether they are decoded on each run.
    pub fn are_codes(&self) -> bool {
        matches!(&self.packing, Packing::Direct(weights) if weights.decoded_bytes() > 0)
    }

    /// The family of the kernel.
    pub fn method(&self) -> Method {
        self.kernel().method()
    }

    /// The kernel, named as by [`Recipe::name`](super::Recipe::name).
    pub fn kernel_name(&self) -> String {
        let prefix = match &self.packing {
            Packing::OnWords(_) | Packing::OnBytes(_) => "winograd-",
            Packing::Direct(weights) if weights.is_centred() => "centred-",
            Packing::Direct(_) if self.are_codes() && self.method() == Method::Float => "decoding-",
            Packing::Direct(_) => "",
        };
        format!("{prefix}{}", self.kernel().name())
    }

    /// The kernel that float weights of this shape get, named as by [`Recipe::name`](super::Recipe::name).
    pub fn float_kernel_name(isa: Isa, shape: FilterShape) -> String {
        float_kernel(isa, shape).name()
    }
}

fn float_kernel(isa: Isa, shape: FilterShape) -> Arc<dyn AnyKernel> {
    let problem = Problem { shape, operands: Operands::Floats, is_one_row: false };
    select(isa, problem).expect("every CPU has a float kernel").0
}

/// Roughly the memory of weights that are packed for `kernel`.
pub(super) fn packed_bytes(kernel: &dyn AnyKernel) -> usize {
    /// For the filter that is being packed, and for the list of steps.
    const BYTES_FOR_EACH_TAP: usize = 32;
    /// For its terms in the sums and in the epilogue.
    const BYTES_FOR_EACH_FILTER: usize = 64;

    let layout = kernel.layout();
    (layout.packed_bytes())
        .saturating_add(layout.shape.filter_len().saturating_mul(BYTES_FOR_EACH_TAP))
        .saturating_add(layout.shape.filters.saturating_mul(BYTES_FOR_EACH_FILTER))
}

impl std::fmt::Debug for Filters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} for {}", self.shape, self.kernel().name())
    }
}
