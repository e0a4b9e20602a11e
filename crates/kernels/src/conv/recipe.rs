//! Choosing how a layer of whole-number weights runs, before any memory is spent on packing them.

use std::sync::Arc;

use super::band::Border;
use super::filters::{Filters, Packing, packed_bytes};
use super::winograd::bytes::{self, OnBytes};
use super::winograd::words::OnWords;
use crate::cpu::Isa;
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{AnyKernel, Method};
use crate::gemm::layout::{Rows, Weights};
use crate::gemm::list::select;
use crate::gemm::packed::PackedWeights;
use crate::gemm::problem::{Coding, FilterShape, Operands, Outputs, Problem, WeightRange};
use crate::simd::LANES;

/// A kernel for a layer whose input is levels, and the form in which it gets the weights.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(super) isa: Isa,
    /// After any groups have been joined.
    pub(super) shape: FilterShape,
    /// How many groups have become one. A filter has weights of zero for the channels that it gains.
    pub(super) joined: usize,
    pub(super) form: Form,
    pub(super) kernel: Arc<dyn AnyKernel>,
    pub(super) cycles: f32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    Plain,
    /// As [`PackedWeights::centred`] has them.
    Centred,
    Blocks,
    /// Winograd's method, for a band of this encoding.
    OnWords(Encoding),
    /// The same, with the problem at its points.
    OnBytes(Encoding, Problem),
}

impl Recipe {
    /// The quickest way to exact sums. No filter's weights may span more than a byte. With a `block`,
    /// each run of so many has a scale. `None` if the input's codes span more than a byte, if a sum
    /// could overflow, or if this CPU has no kernel for such blocks.
    pub fn new(
        isa: Isa,
        shape: FilterShape,
        (range, block): (WeightRange, Option<usize>),
        input: Coding,
        outputs: Outputs,
    ) -> Option<Self> {
        let encoding = Encoding::unsigned(input)?;
        let bound = shape.filter_len().checked_mul(range.largest * encoding.reach())?;
        let bound = i32::try_from(bound).ok()?;
        let problem =
            |operands| Problem { shape, operands, is_one_row: outputs == Outputs::OnePixel };
        let recipe = |form, problem| {
            let (kernel, cycles) = select(isa, problem)?;
            Some(Self { isa, shape, joined: 1, form, kernel, cycles })
        };
        if let Some(block) = block {
            return recipe(Form::Blocks, problem(Operands::Blocks(input, range, block)));
        }
        let plain = recipe(Form::Plain, problem(Operands::Levels(input, range)))?;
        if plain.method() == Method::Depthwise {
            return Some(plain);
        }
        let other = if !range.fits_bytes {
            // Joining groups would add zeros, which may be far from a filter's weights.
            recipe(Form::Centred, problem(Operands::Levels(input, range.centred())))
                .filter(|centred| centred.method() == Method::Integer)
        } else if let Some((joined, shape)) = join_narrow_groups(shape)
            && let Some(merged) = Self::new(isa, shape, (range.with_zero(), None), input, outputs)
        {
            return Some(Self { joined: joined * merged.joined, ..merged });
        } else {
            let Outputs::Image(sizes) = outputs else { return Some(plain) };
            let on_words = OnWords::problem(shape, sizes, bound).and_then(|problem| {
                let recipe = recipe(Form::OnWords(encoding), problem)?;
                Some(Self { cycles: OnWords::cycles(shape, recipe.cycles), ..recipe })
            });
            let on_bytes = OnBytes::problem(shape, range, encoding, bound).and_then(|problem| {
                let recipe = recipe(Form::OnBytes(encoding, problem), problem)
                    .filter(|recipe| OnBytes::suits(&*recipe.kernel))?;
                Some(Self {
                    cycles: OnBytes::cycles(&*recipe.kernel) * OnBytes::waste(sizes),
                    ..recipe
                })
            });
            on_words.into_iter().chain(on_bytes).min_by(|a, b| a.cycles.total_cmp(&b.cycles))
        };
        Some(other.filter(|other| other.cycles < plain.cycles).unwrap_or(plain))
    }

    /// The family of the kernel.
    pub fn method(&self) -> Method {
        self.kernel.method()
    }

    /// The kernel's step, its tile's pixels and filters, and its target: `dot 6x64 avx512-vnni`.
    pub fn name(&self) -> String {
        let prefix = match self.form {
            Form::OnWords(_) | Form::OnBytes(..) => "winograd-",
            Form::Centred => "centred-",
            Form::Plain | Form::Blocks => "",
        };
        format!("{prefix}{}", self.kernel.name())
    }

    /// Roughly the cycles that one output pixel takes.
    pub fn cycles(&self) -> f32 {
        self.cycles
    }

    /// Roughly the memory that [`Self::pack`] takes.
    pub fn bytes(&self) -> usize {
        let copies = match self.form {
            Form::OnWords(_) => OnWords::points(self.shape),
            Form::OnBytes(..) => bytes::POINTS,
            Form::Plain | Form::Centred | Form::Blocks => 1,
        };
        packed_bytes(&*self.kernel).saturating_mul(copies)
    }

    /// `rows(filter, out)` writes a filter's weights, in the order height, width, channel. If they are
    /// in blocks, `scales` does so for their scales.
    pub fn pack(
        &self,
        rows: &dyn Fn(usize, &mut [i16]),
        scales: &dyn Fn(usize, &mut [f32]),
    ) -> Filters {
        let Self { isa, shape, kernel, .. } = self.clone();
        let joined_rows = |filter, out: &mut [i16]| self.write_joined(rows, filter, out);
        let rows: Rows<i16> = if self.joined > 1 { &joined_rows } else { rows };
        let encoding = match self.form {
            Form::OnWords(encoding) | Form::OnBytes(encoding, _) => encoding,
            _ => kernel.layout().encoding.expect("the kernel takes levels"),
        };
        let packing = match self.form {
            Form::Plain => Packing::Direct(PackedWeights::new(kernel, Weights::Integers(rows))),
            Form::Centred => Packing::Direct(PackedWeights::centred(kernel, rows)),
            Form::Blocks => {
                Packing::Direct(PackedWeights::new(kernel, Weights::Blocks(rows, scales)))
            }
            Form::OnWords(_) => {
                Packing::OnWords(OnWords::new(&kernel, shape, rows, encoding.shift))
            }
            Form::OnBytes(_, problem) => {
                Packing::OnBytes(OnBytes::new(isa, (problem, kernel), rows, encoding))
            }
        };
        Filters { isa, shape, border: Border::Levels(encoding), packing }
    }

    fn write_joined(&self, rows: Rows<i16>, filter: usize, out: &mut [i16]) {
        let Self { shape, joined, .. } = *self;
        let (channels, mut own) = (shape.channels / joined, vec![0; out.len() / joined]);
        rows(filter, &mut own);
        let place = filter / (shape.filters / shape.groups / joined) % joined * channels;
        out.fill(0);
        for (from, to) in own.chunks(channels).zip(out.chunks_mut(shape.channels)) {
            to[place..][..channels].copy_from_slice(from);
        }
    }
}

/// How many neighbouring groups to join, if their filters would leave most of a vector empty, and the
/// shape that they then have.
fn join_narrow_groups(shape: FilterShape) -> Option<(usize, FilterShape)> {
    let FilterShape { filters, channels, groups, .. } = shape;
    let joined = (2..=LANES.checked_div(filters / groups)?)
        .rfind(|&joined| groups.is_multiple_of(joined) && channels > 0)?;
    Some((joined, FilterShape { channels: channels * joined, groups: groups / joined, ..shape }))
}
