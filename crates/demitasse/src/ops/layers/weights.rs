//! A layer's constant weights, which all of a model's plans share.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::ArcSwap;
use demitasse_kernels::{
    BlockMatrix, Coding, FilterShape, Filters, Isa, Outputs, Recipe, WeightRange,
};

use crate::error::Result;
use crate::limits::Memory;
use crate::ops::levels::lattice;
use crate::ops::matrix::{QuantizedMatrix, largest_magnitude};

const PACKING: &str = "packing the weights";

#[derive(Debug)]
pub(crate) struct Weights {
    pub shape: FilterShape,
    pub(super) isa: Isa,
    pad: f32,
    /// No weight has a larger magnitude.
    pub(super) bound: f32,
    pub(super) form: Form,
    /// Whether a float input may be rounded to 8 bits.
    pub(super) may_round: bool,
    /// What plans have needed of a whole matrix. No thread waits for another to pack, since a forked
    /// process would wait forever.
    packings: ArcSwap<Vec<Packing>>,
}

#[derive(Debug)]
pub(super) enum Form {
    /// They are held only in their packed form.
    Floats(Arc<Filters>),
    /// Whole numbers times scales, which are packed when a plan shows what their input is.
    Whole { matrix: Arc<QuantizedMatrix>, range: WeightRange, bits: u32 },
    /// Codes that a kernel decodes as it goes, against floats.
    Blocks { filters: Arc<Filters>, bits: u32 },
}

#[derive(Clone, Debug)]
struct Packing {
    /// The input's coding and the kernel's name, or `None` for floats.
    key: Option<(Coding, String)>,
    filters: Arc<Filters>,
    bytes: usize,
}

impl Weights {
    /// Packs floats, for an image that is padded with `pad`. `row` writes those of a filter, in the
    /// order height, width, channel.
    pub(crate) fn floats(
        isa: Isa,
        memory: &mut Memory,
        shape: FilterShape,
        pad: f32,
        row: &dyn Fn(usize, &mut [f32]),
    ) -> Result<Self> {
        memory.take(Filters::packed_bytes(isa, shape), PACKING)?;
        let bound = std::cell::Cell::new(0.0);
        let filters = Filters::from_floats(isa, shape, pad, &|filter, out| {
            row(filter, out);
            bound.set(largest_magnitude(&[bound.get(), largest_magnitude(out)]));
        });
        Ok(Self::new(isa, shape, pad, bound.get(), Form::Floats(Arc::new(filters))))
    }

    /// Takes a matrix that is [whole](QuantizedMatrix::into_whole).
    pub(crate) fn whole(isa: Isa, shape: FilterShape, pad: f32, matrix: QuantizedMatrix) -> Self {
        let used = matrix.whole_values();
        // The width of the smallest evenly spaced grid that holds the values.
        let count = lattice(used.iter().copied().map(i32::from)).map_or(0, |(_, _, count)| count);
        let bits = count.max(2).next_power_of_two().ilog2().min(matrix.codes.bits());
        let (bound, range) = (matrix.bound(), WeightRange::of(&used));
        Self::new(isa, shape, pad, bound, Form::Whole { matrix: Arc::new(matrix), range, bits })
    }

    /// For one group. No weight's magnitude is above `bound`.
    pub(crate) fn blocks(
        isa: Isa,
        (shape, pad): (FilterShape, f32),
        (matrix, bound): (Arc<BlockMatrix>, f32),
        may_round: bool,
    ) -> Self {
        let bits = matrix.shape().bits as u32;
        let filters =
            Arc::new(Filters::from_blocks(isa, shape, pad, (matrix, bound.is_finite()), may_round));
        Self::new(isa, shape, pad, bound, Form::Blocks { filters, bits }).rounding(may_round)
    }

    /// Lets the layer round an input that stays floats.
    pub(crate) fn rounding(self, may_round: bool) -> Self {
        Self { may_round, ..self }
    }

    fn new(isa: Isa, shape: FilterShape, pad: f32, bound: f32, form: Form) -> Self {
        Self { shape, isa, pad, bound, form, may_round: false, packings: ArcSwap::default() }
    }

    /// Whole weights for only some of the input's channels, to be packed apart from these.
    pub(super) fn for_channels(&self, memory: &mut Memory, channels: Range<usize>) -> Option<Self> {
        let Form::Whole { ref matrix, range, bits } = self.form else { return None };
        let (shape, matrix) = if channels == (0..self.shape.channels * self.shape.groups) {
            (self.shape, Arc::clone(matrix))
        } else if self.shape.groups == 1 && !channels.is_empty() {
            memory.take(matrix.bytes() / self.shape.channels * channels.len(), PACKING).ok()?;
            let shape = FilterShape { channels: channels.len(), ..self.shape };
            (shape, Arc::new(matrix.select_columns(self.shape.channels, channels)?))
        } else {
            return None;
        };
        Some(Self::new(self.isa, shape, self.pad, self.bound, Form::Whole { matrix, range, bits }))
    }

    pub(super) fn bits(&self) -> Option<u32> {
        match &self.form {
            Form::Floats(_) => None,
            &Form::Whole { bits, .. } | &Form::Blocks { bits, .. } => Some(bits),
        }
    }

    /// What a filter's sum over whole weights is multiplied by. A kernel applies the scales of blocks.
    pub(super) fn scale(&self, filter: usize) -> f32 {
        match &self.form {
            Form::Whole { matrix, .. } if matrix.blocks() == 1 => matrix.scale(filter, 0),
            _ => 1.0,
        }
    }

    /// `None` unless the weights are whole, and a kernel can sum them exactly.
    pub(super) fn recipe(&self, input: Coding, outputs: Outputs) -> Option<Recipe> {
        let Form::Whole { matrix, range, .. } = &self.form else { return None };
        let block = (matrix.blocks() > 1).then_some(matrix.block);
        Recipe::new(self.isa, self.shape, (*range, block), input, outputs)
    }

    /// Whole weights, packed by a recipe for levels or else for floats. All of their packings count
    /// against `memory`, since they stay as long as the model does.
    pub(super) fn packed(
        &self,
        memory: &mut Memory,
        levels: Option<(Coding, &Recipe)>,
    ) -> Result<Option<Arc<Filters>>> {
        /// Only a quantizer that changes with the input's shape could need more.
        const MAX_PACKINGS: usize = 4;
        /// Fewer weights than this stay in the cache as floats, and are not worth decoding on each run.
        const MIN_DECODED: usize = 1 << 16;

        let Form::Whole { matrix, .. } = &self.form else { return Ok(None) };
        let (key, known) =
            (levels.map(|(coding, recipe)| (coding, recipe.name())), self.packings.load_full());
        memory.take(known.iter().map(|packing| packing.bytes).sum(), PACKING)?;
        if let Some(packing) = known.iter().find(|packing| packing.key == key) {
            return Ok(Some(Arc::clone(&packing.filters)));
        }
        let is_large = matrix.rows * matrix.columns >= MIN_DECODED;
        let blocks =
            matrix.block_shape().filter(|_| self.shape.groups == 1 && (is_large || self.may_round));
        let bytes = match (levels, blocks) {
            (Some((_, recipe)), _) => recipe.bytes(),
            (None, Some(blocks)) => blocks.bytes(),
            (None, None) => Filters::packed_bytes(self.isa, self.shape),
        };
        memory.take(bytes, PACKING)?;
        let filters = Arc::new(match (levels, blocks) {
            (Some((_, recipe)), _) => {
                recipe.pack(&|filter, out| matrix.whole_row(filter, out), &|filter, out| {
                    out.iter_mut()
                        .enumerate()
                        .for_each(|(block, out)| *out = matrix.scale(filter, block));
                })
            }
            (None, Some(blocks)) => {
                let matrix = (Arc::new(matrix.to_blocks(blocks)), true);
                Filters::from_blocks(self.isa, self.shape, self.pad, matrix, self.may_round)
            }
            (None, None) => self.pack_floats(matrix, self.shape, 0),
        });
        let packing = Packing { key, filters: Arc::clone(&filters), bytes };
        self.packings.rcu(|known| {
            let others =
                known.iter().filter(|known| known.key != packing.key).take(MAX_PACKINGS - 1);
            std::iter::once(&packing).chain(others).cloned().collect::<Vec<_>>()
        });
        Ok(Some(filters))
    }

    /// The filters of `shape`, from `first` on.
    pub(super) fn pack_floats(
        &self,
        matrix: &QuantizedMatrix,
        shape: FilterShape,
        first: usize,
    ) -> Filters {
        Filters::from_floats(self.isa, shape, self.pad, &|filter, out| {
            matrix.decode_row(first + filter, out)
        })
    }
}
