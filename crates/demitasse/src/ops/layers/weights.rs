//! A layer's constant weights, which all of a model's plans share.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::ArcSwap;
use demitasse_kernels::{
    Coding, FilterShape, Filters, Isa, Outputs, QuantMatrix, Recipe, WeightRange, largest_magnitude,
};
use once_cell::race::OnceBox;

use super::input_format::{InputFormat, Span};
use crate::error::{Result, bail};
use crate::limits::Memory;
use crate::ops::levels::{bits_for, lattice};
use crate::ops::quant::{
    IntegerSet, has_integer_scheme, integer_rows, integer_values, select_columns,
};

const PACKING: &str = "packing the weights";

#[derive(Debug)]
pub(crate) struct Weights {
    pub shape: FilterShape,
    pub(super) isa: Isa,
    pad: f32,
    /// No weight has a larger magnitude.
    pub(super) bound: f32,
    form: Form,
    /// What plans have made of codes. No thread waits for another to pack, since a forked process would
    /// wait forever.
    packings: ArcSwap<Vec<Packing>>,
}

/// Floats and bytes meet only one kind of input, so they are held only as their kernel reads them.
#[derive(Debug)]
enum Form {
    Floats(Arc<Filters>),
    /// For an input with a zero point. `totals` has the sum of each filter's weights.
    Bytes {
        filters: Arc<Filters>,
        totals: Vec<i32>,
    },
    /// `integers` takes a pass over the matrix, so it waits until the input turns out to be levels.
    Codes {
        matrix: Arc<QuantMatrix>,
        integers: OnceBox<Option<Integers>>,
    },
}

/// What codes stand for, if that is whole numbers.
#[derive(Clone, Copy, Debug)]
struct Integers {
    range: WeightRange,
    /// The width of the smallest evenly spaced grid that holds them.
    bits: u32,
}

#[derive(Clone, Debug)]
struct Packing {
    input: InputFormat,
    filters: Arc<Filters>,
    bytes: usize,
}

impl Weights {
    /// Fewer weights than this stay in the cache as floats, and are not worth decoding on each run.
    const MIN_DECODED: usize = 1 << 16;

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

    /// Packs whole numbers, for an input of any bytes. `row` writes those of a filter, which span no more
    /// than a byte.
    pub(super) fn bytes(
        isa: Isa,
        memory: &mut Memory,
        shape: FilterShape,
        row: &dyn Fn(usize, &mut [i16]),
    ) -> Result<Self> {
        const BYTES: Coding = Coding { levels: 256, first: 0, gap: 1, pad: 0 };

        let (mut weights, mut used) = (vec![0; shape.filter_len()], IntegerSet::new());
        let total = |filter| {
            row(filter, &mut weights);
            used.extend(&weights);
            weights.iter().fold(0i32, |total, &weight| total.wrapping_add(weight.into()))
        };
        let totals = (0..shape.filters).map(total).collect();
        let range = WeightRange::of(&used.values()).measured(shape, row);
        let Some(recipe) = Recipe::new(isa, shape, (range, None), BYTES, Outputs::Any) else {
            let len = weights.len();
            bail!(Unsupported, "a sum of {len} products of these weights could overflow int32");
        };
        memory.take(recipe.bytes(), PACKING)?;
        let filters = Arc::new(recipe.pack(row, &|_, _| {}));
        Ok(Self::new(isa, shape, 0.0, u8::MAX.into(), Form::Bytes { filters, totals }))
    }

    /// Takes a matrix with a row for each filter. Whoever made it has counted its memory.
    pub(crate) fn codes(isa: Isa, shape: FilterShape, pad: f32, matrix: Arc<QuantMatrix>) -> Self {
        Self::new(isa, shape, pad, matrix.bound(), Form::Codes { matrix, integers: OnceBox::new() })
    }

    fn new(isa: Isa, shape: FilterShape, pad: f32, bound: f32, form: Form) -> Self {
        Self { shape, isa, pad, bound, form, packings: ArcSwap::default() }
    }

    /// Whether a layer of this shape can decode its weights on each run, and would save much memory by it.
    pub(crate) fn is_worth_decoding(shape: FilterShape) -> bool {
        shape.groups == 1 && shape.filters * shape.filter_len() >= Self::MIN_DECODED
    }

    fn matrix(&self) -> Option<&Arc<QuantMatrix>> {
        if let Form::Codes { matrix, .. } = &self.form { Some(matrix) } else { None }
    }

    /// The matrix, if the kernels can read it as it is.
    fn readable(&self) -> Option<&Arc<QuantMatrix>> {
        self.matrix().filter(|matrix| matrix.suits_kernels() && self.shape.groups == 1)
    }

    /// Whether a kernel decodes them on each run against floats. Few integer weights are decoded once.
    fn stays_as_codes(&self) -> bool {
        self.readable().is_some()
            && (Self::is_worth_decoding(self.shape) || !self.may_be_integers())
    }

    pub(super) fn takes_bytes(&self) -> bool {
        matches!(self.form, Form::Bytes { .. })
    }

    /// Whether they are codes that stand for something other than floats.
    pub(super) fn are_quantized(&self) -> bool {
        self.matrix().is_some_and(|matrix| !matrix.scheme().is_float())
    }

    /// Whether [`Self::recipe`] is worth asking for.
    pub(super) fn may_be_integers(&self) -> bool {
        self.matrix().is_some_and(|matrix| has_integer_scheme(matrix, self.shape.channels))
    }

    /// Whether a kernel can multiply them by floats that are rounded with a scale for each `span`.
    pub(super) fn can_round(&self, span: usize) -> bool {
        self.readable().is_some_and(|matrix| Filters::can_round(self.isa, self.shape, matrix, span))
    }

    fn integers(&self) -> Option<Integers> {
        let Form::Codes { matrix, integers } = &self.form else { return None };
        let find = || {
            let used = self.may_be_integers().then(|| integer_values(matrix))??;
            let count =
                lattice(used.iter().copied().map(i32::from)).map_or(0, |(_, _, count)| count);
            let bits = bits_for(count).min(matrix.scheme().bits as u32);
            let range = WeightRange::of(&used).measured(self.shape, &integer_rows(matrix));
            Some(Integers { range, bits })
        };
        *integers.get_or_init(|| Box::new(find()))
    }

    /// Integer weights for only some of the input's channels, to be packed apart from these.
    pub(super) fn for_channels(&self, memory: &mut Memory, channels: Range<usize>) -> Option<Self> {
        let (matrix, integers) = (self.matrix()?, self.integers()?);
        let (shape, matrix) = if channels == (0..self.shape.channels * self.shape.groups) {
            (self.shape, Arc::clone(matrix))
        } else if self.shape.groups == 1 && !channels.is_empty() {
            memory.take(matrix.bytes() / self.shape.channels * channels.len(), PACKING).ok()?;
            let shape = FilterShape { channels: channels.len(), ..self.shape };
            (shape, Arc::new(select_columns(matrix, self.shape.channels, channels)?))
        } else {
            return None;
        };
        let form = Form::Codes { matrix, integers: OnceBox::with_value(Box::new(Some(integers))) };
        Some(Self::new(self.isa, shape, self.pad, self.bound, form))
    }

    pub(super) fn bits(&self) -> Option<u32> {
        match &self.form {
            Form::Floats(_) => None,
            Form::Bytes { .. } => Some(8),
            Form::Codes { matrix, .. } => {
                Some(self.integers().map_or(matrix.scheme().bits as u32, |integers| integers.bits))
            }
        }
    }

    /// The sum of each filter's weights, if they [take bytes](Self::takes_bytes).
    pub(super) fn totals(&self) -> &[i32] {
        if let Form::Bytes { totals, .. } = &self.form { totals } else { &[] }
    }

    /// What a filter's sum over integer weights is multiplied by. A kernel applies the scales of blocks.
    pub(super) fn scale(&self, filter: usize) -> f32 {
        self.matrix()
            .filter(|matrix| matrix.blocks() == 1)
            .map_or(1.0, |matrix| matrix.scale(filter, 0))
    }

    /// `None` unless the weights are integers, and a kernel can sum them exactly.
    pub(super) fn recipe(&self, input: Coding, outputs: Outputs) -> Option<Recipe> {
        let (matrix, Integers { range, .. }) = (self.matrix()?, self.integers()?);
        let block = (matrix.blocks() > 1).then_some(matrix.scheme().block);
        Recipe::new(self.isa, self.shape, (range, block), input, outputs)
    }

    /// The weights as the kernel for `input` reads them, packed anew unless they are held so.
    pub(super) fn pack(&self, memory: &mut Memory, input: &InputFormat) -> Result<Arc<Filters>> {
        let Self { isa, shape, pad, .. } = *self;
        let matrix = match &self.form {
            Form::Floats(filters) | Form::Bytes { filters, .. } => return Ok(Arc::clone(filters)),
            Form::Codes { matrix, .. } => matrix,
        };
        Ok(Arc::new(match *input {
            InputFormat::Levels { ref recipe, .. } => {
                memory.take(recipe.bytes(), PACKING)?;
                recipe.pack(&integer_rows(matrix), &|filter, out| {
                    (0..).zip(out).for_each(|(block, out)| *out = matrix.scale(filter, block));
                })
            }
            InputFormat::Dynamic(Span::Block(span)) => {
                Filters::from_codes(isa, shape, pad, Arc::clone(matrix), Some(span))
            }
            _ if self.stays_as_codes() => {
                Filters::from_codes(isa, shape, pad, Arc::clone(matrix), None)
            }
            _ => {
                memory.take(Filters::packed_bytes(isa, shape), PACKING)?;
                let decode = std::cell::RefCell::new(matrix.decoder());
                Filters::from_floats(isa, shape, pad, &|filter, out| {
                    decode.borrow_mut()(filter, out)
                })
            }
        }))
    }

    /// The same, kept for other plans. All that are kept count against `memory`, since they stay as long
    /// as the model does.
    pub(super) fn packed(&self, memory: &mut Memory, input: &InputFormat) -> Result<Arc<Filters>> {
        /// Only a quantizer that changes with the input's shape could need more.
        const MAX_PACKINGS: usize = 4;

        let known = self.packings.load_full();
        memory.take(known.iter().map(|packing| packing.bytes).sum(), PACKING)?;
        if let Some(packing) = known.iter().find(|packing| packing.input.packs_like(input)) {
            return Ok(Arc::clone(&packing.filters));
        }
        let room = memory.room();
        let filters = self.pack(memory, input)?;
        let packing = Packing {
            input: input.clone(),
            filters: Arc::clone(&filters),
            bytes: room - memory.room(),
        };
        self.packings.rcu(|known| {
            let others =
                known.iter().filter(|known| !known.input.packs_like(input)).take(MAX_PACKINGS - 1);
            std::iter::once(&packing).chain(others).cloned().collect::<Vec<_>>()
        });
        Ok(filters)
    }
}
