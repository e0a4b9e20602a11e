//! A convolution or dense layer with packed weights, and whatever has been fused into its output.

use std::ops::Range;
use std::sync::Arc;

use demitasse_kernels::{Activations, Convolution, Epilogue, Filters, Method, Outputs};

use super::finish::{Bend, Finish, Terms, epilogue};
use super::geometry::{Geometry, convolve};
use super::input_format::{InputFormat, ROUNDING_SPAN, Span};
use super::report::{Report, WhyFloat, family};
use super::weights::Weights;
use super::zero_point::{self, check_input, zero_points};
use crate::context::Context;
use crate::error::Result;
use crate::limits::Memory;
use crate::ops::levels::{Grid, check_reach};
use crate::ops::{Kind, List, Operand, Operator, SampleRule, single};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// The result is `finish(sum * scale + bias + residual * residual_scale)`, with three numbers for each filter.
/// A [`Bend`] may come before the residual.
///
/// The first input is the activations, and the last is the residual if one was added. Bytes with a
/// [scale for the tensor](Span::Tensor) are followed by their zero point, and by that scale if it was added.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(super) geometry: Geometry,
    pub(super) weights: Arc<Weights>,
    pub(super) input: InputFormat,
    /// One for each filter, or none while they are all [`Terms::IDENTITY`]. A language model has millions
    /// of filters, whose terms would take a tenth as much memory as 1-bit weights do.
    pub(super) terms: Arc<[Terms]>,
    pub(super) has_input_scale: bool,
    pub(super) has_residual: bool,
    pub(super) finish: Option<Arc<Finish>>,
    /// The largest magnitude of a float input for which `finish` is known to hold.
    pub(super) input_reach: f32,
    /// `terms` and `finish`, as the kernel takes them.
    epilogue: Arc<Epilogue>,
    /// The weights, once a plan has packed them. Until then, each run packs them.
    filters: Option<Arc<Filters>>,
}

impl Layer {
    /// A layer from floats to floats, or from bytes to int32 if the weights were packed for those.
    pub(crate) fn new(geometry: Geometry, weights: Weights) -> Self {
        let (input, finish) = match weights.takes_bytes() {
            true => (InputFormat::Dynamic(Span::Tensor), Some(Arc::new(Finish::KeepIntegers))),
            false if weights.are_quantized() => (InputFormat::Float(WhyFloat::Input), None),
            false => (InputFormat::Float(WhyFloat::Weights), None),
        };
        let epilogue = match finish {
            None => Epilogue::identity(weights.shape.filters),
            _ => epilogue(
                std::iter::repeat_n(Terms::IDENTITY, weights.shape.filters),
                finish.as_deref(),
            ),
        };
        Self {
            geometry,
            weights: Arc::new(weights),
            input,
            epilogue: Arc::new(epilogue),
            terms: Arc::default(),
            has_input_scale: false,
            has_residual: false,
            finish,
            input_reach: f32::INFINITY,
            filters: None,
        }
    }

    /// A new layer, rounding its floats to 8 bits with a scale for up to `span` channels, if one is given and
    /// its weights allow.
    pub(crate) fn rounding(self, span: Option<usize>) -> Self {
        const SHORTEST_SPAN: usize = 16;

        let Some(span) = span.filter(|_| self.weights.are_quantized()) else { return self };
        // Only a dense layer's blocks are chosen for longer spans.
        let longest =
            if matches!(self.geometry, Geometry::Dense) { span } else { span.min(ROUNDING_SPAN) };
        let mut spans = std::iter::successors(Some(longest), |&span| {
            (span > SHORTEST_SPAN).then_some(span / 2)
        });
        let input = match spans.find(|&span| self.weights.can_round(span)) {
            Some(span) => InputFormat::Dynamic(Span::Block(span)),
            None => InputFormat::Float(WhyFloat::Rounding),
        };
        Self { input, ..self }
    }

    /// Whether the layer takes floats, and might take levels instead.
    pub(crate) fn wants_levels(&self) -> bool {
        self.input.takes_floats() && self.weights.may_be_integers()
    }

    pub(crate) fn takes_levels(&self) -> bool {
        matches!(self.input, InputFormat::Levels { .. })
    }

    /// This layer, taking levels on `grid` in place of the floats that they stand for. It must be
    /// [prepared](Self::prepare) before it runs.
    pub(crate) fn on_levels(&self, grid: &Grid) -> Result<Self, WhyFloat> {
        let shape = self.weights.shape;
        let input_step =
            |filter: usize| grid.step(filter / (shape.filters / shape.groups) * shape.channels);
        let is_even = |group: &[f32]| group.iter().all(|&step| step == group[0]);
        if !grid.steps.chunks(shape.channels.max(1)).all(is_even) {
            return Err(WhyFloat::ChannelScales);
        }
        let coding = grid.coding(self.geometry.pad()).ok_or(WhyFloat::Padding)?;
        let recipe = self.weights.recipe(coding, Outputs::Any).ok_or(WhyFloat::Range)?;
        let layer = self.edited(|layer| {
            layer.input = InputFormat::Levels { bits: grid.bits(), coding, recipe: recipe.into() };
            for (filter, Terms { scale, .. }) in
                Arc::make_mut(&mut layer.terms).iter_mut().enumerate()
            {
                *scale *= f64::from(self.weights.scale(filter)) * f64::from(input_step(filter));
            }
        });
        layer.has_finite_terms().then_some(layer).ok_or(WhyFloat::Range)
    }

    /// The part of a new layer's sums that comes from some channels of its input. `None` if parts would
    /// not add up to the whole, as when each would count the padding.
    pub(crate) fn for_channels(&self, memory: &mut Memory, channels: Range<usize>) -> Option<Self> {
        let is_linear = self.geometry.pad().is_none_or(|pad| pad == 0.0);
        let weights = is_linear.then(|| self.weights.for_channels(memory, channels))??;
        Some(Self::new(self.geometry.clone(), weights))
    }

    /// Roughly the cycles that one output pixel takes.
    pub(crate) fn cycles(&self) -> f32 {
        match &self.input {
            InputFormat::Levels { recipe, .. } => recipe.cycles(),
            _ => Filters::float_cycles(self.weights.isa, self.weights.shape),
        }
    }

    /// This layer with its weights packed. The input's shape, if it is known, helps to choose how.
    pub(crate) fn prepare(&self, memory: &mut Memory, input: Option<&[usize]>) -> Result<Self> {
        let mut layer = self.clone();
        if let InputFormat::Levels { coding, recipe, .. } = &mut layer.input
            && let Some(Ok((axes, output))) =
                input.map(|input| self.geometry.place(input, self.weights.shape))
            && let Some(better) = self
                .weights
                .recipe(*coding, Outputs::of(output.iter().rev().skip(1).product(), axes))
        {
            **recipe = better;
        }
        layer.filters = Some(self.weights.packed(memory, &layer.input)?);
        Ok(layer)
    }

    /// This layer, adding for itself the zeros that were `added` before and after each axis of its input.
    pub(crate) fn after_padding(&self, added: &[[usize; 2]]) -> Option<Self> {
        // Bytes are padded with their zero point.
        let geometry = self.geometry.absorbing(added).filter(|_| !self.weights.takes_bytes())?;
        Some(Self { geometry, ..self.clone() })
    }

    /// Gives a new layer a bias for each filter, or none if `bias` is empty.
    pub(crate) fn with_bias(&self, bias: &[f32]) -> Self {
        self.edited(|layer| {
            Arc::make_mut(&mut layer.terms)
                .iter_mut()
                .zip(bias)
                .for_each(|(terms, &bias)| terms.bias = bias.into())
        })
    }

    /// Notes why the layer does not take levels, unless it rounds its input.
    pub(crate) fn in_float_because(&self, reason: WhyFloat) -> Self {
        match self.input {
            InputFormat::Float(_) => Self { input: InputFormat::Float(reason), ..self.clone() },
            _ => self.clone(),
        }
    }

    pub(super) fn terms(&self) -> impl ExactSizeIterator<Item = Terms> {
        (0..self.weights.shape.filters)
            .map(|filter| *self.terms.get(filter).unwrap_or(&Terms::IDENTITY))
    }

    pub(super) fn bend(&self) -> Option<&Bend> {
        if let Some(Finish::Bend(bend)) = self.finish.as_deref() { Some(bend) } else { None }
    }

    /// An infinite term would turn a zero sum into NaN, where the separate operators would not.
    pub(super) fn has_finite_terms(&self) -> bool {
        let numbers = |terms: &Terms| [terms.scale, terms.bias, terms.residual_scale];
        let later = self.bend().into_iter().flat_map(|bend| &bend.terms);
        self.terms.iter().chain(later).flat_map(numbers).all(|term| (term as f32).is_finite())
    }

    pub(super) fn edited(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut layer = Self { terms: self.terms().collect(), ..self.clone() };
        edit(&mut layer);
        layer.epilogue = Arc::new(epilogue(layer.terms.iter().copied(), layer.finish.as_deref()));
        layer
    }

    /// Computes the result for bytes with one zero point, or one for each row. `others` are the inputs
    /// after those.
    pub(super) fn run_on_bytes(
        &self,
        mut cx: Context,
        (input, zero_points): (TensorView, &[i32]),
        others: &[TensorView],
        out: &mut TensorViewMut,
    ) -> Result<()> {
        let (shape, totals) = (self.weights.shape, self.weights.totals());
        let (mut axes, _) = self.geometry.place(input.shape(), shape)?;
        let (copy, zero_point) =
            zero_point::stage(&mut cx, (&self.geometry, shape), input, zero_points[0], &mut axes)?;
        let offsets = totals.iter().map(|total| total.wrapping_mul(-zero_point));
        let mut epilogue = Epilogue::clone(&self.epilogue).with_offsets(offsets);
        if self.has_input_scale {
            let product = |terms: &Terms, scale: f32| (terms.scale * f64::from(scale)) as f32;
            epilogue = match others[0].values() {
                &[scale] => {
                    epilogue.with_scales(self.terms.iter().map(|terms| product(terms, scale)))
                }
                each => epilogue.with_scales(
                    self.terms.iter().zip(each).map(|(terms, &scale)| product(terms, scale)),
                ),
            };
        }
        let conv = Convolution {
            axes,
            input: Activations::Levels(copy.as_ref().map_or(input.as_bytes(), Tensor::as_bytes)),
            filters: &*self.weights.pack(&mut cx.memory, &self.input)?,
            epilogue: &epilogue,
            residual: self.residual(others),
        };
        self.convolve(cx, conv, out)?;
        if zero_points.len() > 1 {
            zero_point::correct_rows(zero_points, totals, out.values());
        }
        Ok(())
    }

    fn residual<'a>(&self, inputs: &[TensorView<'a>]) -> Option<Activations<'a>> {
        inputs.last().copied().filter(|_| self.has_residual).map(activations)
    }

    fn convolve(&self, cx: Context, conv: Convolution, out: &mut TensorViewMut) -> Result<()> {
        let saw_nan = convolve(cx, conv, out)?;
        match self.finish.as_deref() {
            Some(Finish::Quantize(thresholds)) => thresholds.check(saw_nan),
            _ => Ok(()),
        }
    }
}

fn activations(view: TensorView) -> Activations {
    match view.dtype() {
        DType::U8 => Activations::Levels(view.values()),
        _ => Activations::Floats(view.values()),
    }
}

impl Operator for Layer {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        if self.input.takes_floats() {
            inputs[0].require_dtype("the input", &[DType::F32])?;
        } else if self.weights.takes_bytes() {
            check_input(inputs[0], inputs[1], matches!(self.geometry, Geometry::Dense))?;
        }
        let dtype = match self.finish.as_deref() {
            Some(Finish::KeepIntegers) => DType::I32,
            Some(Finish::Quantize(_)) => DType::U8,
            Some(Finish::Clamp(..) | Finish::Bend(_)) | None => DType::F32,
        };
        single(TensorType {
            dtype,
            shape: self.geometry.place(inputs[0].shape, self.weights.shape)?.1,
        })
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        if self.input.takes_floats() {
            check_reach(inputs[0].values(), self.input_reach)?;
        } else if self.weights.takes_bytes() {
            return self.run_on_bytes(
                cx,
                (inputs[0], &zero_points(inputs[1])),
                &inputs[2..],
                &mut outputs[0],
            );
        }
        let (axes, _) = self.geometry.place(inputs[0].shape(), self.weights.shape)?;
        let filters = match &self.filters {
            Some(filters) => filters,
            None => &self.weights.pack(&mut cx.memory, &self.input)?,
        };
        let (input, residual) = (activations(inputs[0]), self.residual(inputs));
        self.convolve(
            cx,
            Convolution { axes, input, filters, epilogue: &self.epilogue, residual },
            &mut outputs[0],
        )
    }

    fn own_bytes(&self) -> usize {
        // The epilogue has the terms again, as floats.
        let terms = size_of_val(&*self.terms) * 3 / 2;
        terms + self.finish.as_ref().map_or(0, |finish| self.bytes_for(finish))
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Layer(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        let (weights, filters) = (&self.weights, self.filters.as_ref());
        let (activation_bits, why_float) = match self.input {
            InputFormat::Float(why) => (None, Some(why.describe())),
            InputFormat::Levels { bits, .. } => (Some(bits), None),
            InputFormat::Dynamic(_) => (Some(8), None),
        };
        let unplanned = if why_float.is_some() { Method::Float } else { Method::Integer };
        let float_kernel =
            || why_float.map(|_| Filters::float_kernel_name(weights.isa, weights.shape));
        Some(Report {
            kernel: family(filters.map_or(unplanned, |filters| filters.method())),
            microkernel: filters.map(|filters| filters.kernel_name()).or_else(float_kernel),
            weight_bits: weights.bits(),
            activation_bits,
            why_float,
        })
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        // Bytes come with one zero point and one scale for the whole tensor.
        SampleRule::All.when(inputs[0].rank() > 1 && !self.weights.takes_bytes())
    }
}
