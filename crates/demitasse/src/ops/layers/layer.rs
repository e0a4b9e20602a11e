//! A convolution or dense layer with packed weights, and whatever has been fused into its output.

use std::ops::Range;
use std::sync::Arc;

use demitasse_kernels::{
    Activation, Activations, Affine, Coding, Convolution, Epilogue, Filters, Outputs, Recipe,
};

use super::geometry::convolve;
use super::report::{Report, WhyFloat, family};
use super::unpacked::convolve_unpacked;
use super::weights::Form;
use super::{Geometry, Weights};
use crate::context::Context;
use crate::error::Result;
use crate::limits::Memory;
use crate::ops::levels::{Grid, Thresholds, check_reach};
use crate::ops::{Kind, List, Operand, Operator, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Inputs: the activations, and then the residual if one was added. The result is
/// `finish(sum * scale + bias + residual * residual_scale)`, with three numbers for each filter.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    geometry: Geometry,
    weights: Arc<Weights>,
    input: Input,
    terms: Arc<[Terms]>,
    has_residual: bool,
    finish: Option<Arc<Finish>>,
    /// The largest magnitude of a float input for which `finish` is known to hold.
    input_reach: f32,
    /// `terms` and `finish`, as the kernel takes them.
    epilogue: Arc<Epilogue>,
    /// Quantized weights, once a plan has packed them. Until then, each run decodes them.
    filters: Option<Arc<Filters>>,
}

/// The numbers of one filter. In double precision, folding several operators rounds only once.
#[derive(Clone, Copy, Debug)]
struct Terms {
    scale: f64,
    bias: f64,
    residual_scale: f64,
}

#[derive(Clone, Debug)]
enum Input {
    Floats(WhyFloat),
    Levels { bits: u32, coding: Coding, recipe: Recipe },
}

/// The last thing that a layer does to a value.
#[derive(Clone, Debug)]
pub(crate) enum Finish {
    Clamp(f32, f32),
    Quantize(Thresholds),
}

impl Layer {
    /// A layer from floats to floats.
    pub(crate) fn new(geometry: Geometry, weights: Weights) -> Self {
        let input = Input::Floats(match weights.form {
            Form::Floats(_) => WhyFloat::Weights,
            Form::Whole { .. } | Form::Blocks { .. } => WhyFloat::Input,
        });
        let identity = Terms { scale: 1.0, bias: 0.0, residual_scale: 0.0 };
        let terms: Arc<[_]> = vec![identity; weights.shape.filters].into();
        Self {
            geometry,
            weights: Arc::new(weights),
            input,
            epilogue: epilogue(&terms, None),
            terms,
            has_residual: false,
            finish: None,
            input_reach: f32::INFINITY,
            filters: None,
        }
    }

    /// Whether the layer takes floats, and could take levels instead.
    pub(crate) fn wants_levels(&self) -> bool {
        matches!((&self.weights.form, &self.input), (Form::Whole { .. }, Input::Floats(_)))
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
            layer.input = Input::Levels { bits: grid.bits(), coding, recipe };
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
            Input::Floats(_) => Filters::float_cycles(self.weights.isa, self.weights.shape),
            Input::Levels { recipe, .. } => recipe.cycles(),
        }
    }

    /// This layer with its weights packed. The input's shape, if it is known, helps to choose how.
    pub(crate) fn prepare(&self, memory: &mut Memory, input: Option<&[usize]>) -> Result<Self> {
        let mut layer = self.clone();
        layer.filters = match &mut layer.input {
            Input::Floats(_) => self.weights.packed(memory, None)?,
            Input::Levels { coding, recipe, .. } => {
                let placed =
                    input.and_then(|input| self.geometry.place(input, self.weights.shape).ok());
                let outputs = placed
                    .map(|(axes, output)| Outputs::of(output.iter().rev().skip(1).product(), axes));
                if let Some(better) =
                    outputs.and_then(|outputs| self.weights.recipe(*coding, outputs))
                {
                    *recipe = better;
                }
                self.weights.packed(memory, Some((*coding, recipe)))?
            }
        };
        Ok(layer)
    }

    /// This layer, adding for itself the zeros that were `added` before and after each axis of its input.
    pub(crate) fn after_padding(&self, added: &[[usize; 2]]) -> Option<Self> {
        Some(Self { geometry: self.geometry.absorbing(added)?, ..self.clone() })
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

    pub(crate) fn in_float_because(&self, reason: WhyFloat) -> Self {
        Self { input: Input::Floats(reason), ..self.clone() }
    }

    /// This layer, followed by `y * scale + bias`, which `affine` gives for each filter.
    pub(crate) fn then_affine(&self, affine: impl Fn(usize) -> (f64, f64)) -> Option<Self> {
        self.then(|layer| {
            for (filter, terms) in Arc::make_mut(&mut layer.terms).iter_mut().enumerate() {
                let (scale, bias) = affine(filter);
                terms.scale *= scale;
                terms.bias = terms.bias * scale + bias;
                terms.residual_scale *= scale;
            }
        })
    }

    /// This layer, plus a second input: floats, or levels on `grid`.
    pub(crate) fn then_add(&self, grid: Option<&Grid>) -> Option<Self> {
        self.then(|layer| {
            layer.has_residual = true;
            for (filter, Terms { bias, residual_scale, .. }) in
                Arc::make_mut(&mut layer.terms).iter_mut().enumerate()
            {
                let (first, gap, step) = grid
                    .map_or((0, 1, 1.0), |grid| (grid.first, grid.gap, grid.step(filter).into()));
                *bias += f64::from(first) * step;
                *residual_scale = f64::from(gap) * step;
            }
        })
        .filter(|_| !self.has_residual)
    }

    /// The memory that `finish` would add to this layer.
    pub(crate) fn bytes_for(&self, finish: &Finish) -> usize {
        match finish {
            Finish::Clamp(..) => 0,
            Finish::Quantize(thresholds) => thresholds.bytes_with_epilogue(self.terms.len()),
        }
    }

    /// This layer, followed by `finish`. Nothing more can follow that.
    pub(crate) fn then_finish(&self, finish: Finish) -> Option<Self> {
        let input_reach = match &finish {
            Finish::Quantize(thresholds) if thresholds.reach.is_finite() => {
                self.input_reach(thresholds.reach)?
            }
            _ => f32::INFINITY,
        };
        self.then(|layer| (layer.finish, layer.input_reach) = (Some(Arc::new(finish)), input_reach))
    }

    /// How large the inputs may be for no result to pass `reach`, which the epilogue cannot check.
    /// `None` if ordinary inputs might not do.
    fn input_reach(&self, reach: f32) -> Option<f32> {
        const ORDINARY: f32 = 1e10;

        // Half is left for the roundings.
        let room = |Terms { scale, bias, .. }: &Terms| {
            (f64::from(reach) / 2.0 - bias.abs()) / scale.abs().max(1.0)
        };
        let largest_sum = self.terms.iter().map(room).fold(f64::INFINITY, f64::min);
        match self.input {
            _ if self.has_residual => None,
            Input::Levels { .. } => {
                // The sums of blocks have been scaled.
                let largest = f64::from(u32::MAX) * f64::from(self.weights.bound).max(1.0);
                (largest_sum > largest).then_some(f32::INFINITY)
            }
            Input::Floats(_) => {
                let gain = f64::from(self.weights.bound) * self.weights.shape.filter_len() as f64;
                let pad = self.geometry.pad().unwrap_or(0.0).abs();
                Some((largest_sum / (gain + 1.0)) as f32).filter(|&limit| limit > pad.max(ORDINARY))
            }
        }
    }

    fn then(&self, edit: impl FnOnce(&mut Self)) -> Option<Self> {
        self.finish.is_none().then(|| self.edited(edit)).filter(Self::has_finite_terms)
    }

    /// An infinite term would turn a zero sum into NaN, where the separate operators would not.
    fn has_finite_terms(&self) -> bool {
        let numbers = |terms: &Terms| [terms.scale, terms.bias, terms.residual_scale];
        self.terms.iter().flat_map(numbers).all(|term| (term as f32).is_finite())
    }

    fn edited(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut layer = self.clone();
        edit(&mut layer);
        layer.epilogue = epilogue(&layer.terms, layer.finish.as_deref());
        layer
    }
}

fn epilogue(terms: &[Terms], finish: Option<&Finish>) -> Arc<Epilogue> {
    let (activation, thresholds) = match finish {
        None => (Activation::NONE, None),
        Some(&Finish::Clamp(low, high)) => (Activation::Clamp(low, high), None),
        Some(Finish::Quantize(thresholds)) => {
            (thresholds.activation(terms.len()), Some(thresholds))
        }
    };
    let affine = |(filter, terms): (usize, &Terms)| {
        let sign = thresholds.map_or(1.0, |thresholds| thresholds.sign(filter));
        let [scale, bias, residual_scale] =
            [terms.scale, terms.bias, terms.residual_scale].map(|term| term as f32 * sign);
        Affine { scale, bias, residual_scale }
    };
    Arc::new(Epilogue::new(&terms.iter().enumerate().map(affine).collect::<Vec<_>>(), activation))
}

fn activations(view: TensorView) -> Activations {
    match view.dtype() {
        DType::U8 => Activations::Levels(view.values()),
        _ => Activations::Floats(view.values()),
    }
}

impl Operator for Layer {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        if let Input::Floats(_) = self.input {
            inputs[0].require_dtype("the input", &[DType::F32])?;
        }
        let dtype = if let Some(Finish::Quantize(_)) = self.finish.as_deref() {
            DType::U8
        } else {
            DType::F32
        };
        single(TensorType {
            dtype,
            shape: self.geometry.place(inputs[0].shape, self.weights.shape)?.1,
        })
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        if let Input::Floats(_) = self.input {
            check_reach(inputs[0].values(), self.input_reach)?;
        }
        let (axes, _) = self.geometry.place(inputs[0].shape(), self.weights.shape)?;
        let input = activations(inputs[0]);
        // Nothing is fused into a layer that will not be packed.
        let filters = match (&self.filters, &self.weights.form) {
            (Some(filters), _) | (None, Form::Floats(filters) | Form::Blocks { filters, .. }) => {
                filters
            }
            (None, Form::Whole { matrix, .. }) => {
                return convolve_unpacked(
                    cx,
                    (&self.weights, matrix),
                    (axes, input),
                    &mut outputs[0],
                );
            }
        };
        let residual = inputs.get(1).copied().map(activations);
        let conv = Convolution { axes, input, filters, epilogue: &self.epilogue, residual };
        let saw_nan = convolve(cx, conv, &mut outputs[0])?;
        match self.finish.as_deref() {
            Some(Finish::Quantize(thresholds)) => thresholds.check(saw_nan),
            _ => Ok(()),
        }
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
        let (weights, weight_bits) = (&self.weights, self.weights.bits());
        Some(match &self.input {
            &Input::Floats(why) => match (&self.filters, &weights.form) {
                (Some(filters), _) | (_, Form::Blocks { filters, .. }) => {
                    let could_round = weights.may_round && why == WhyFloat::Input;
                    let why = if could_round { WhyFloat::Rounding } else { why };
                    Report::of_floats(filters, weight_bits, why)
                }
                _ => {
                    let microkernel = Some(Filters::float_kernel_name(weights.isa, weights.shape));
                    Report { microkernel, weight_bits, ..Report::float(why) }
                }
            },
            Input::Levels { bits, recipe, .. } => Report {
                kernel: family(recipe.method()),
                microkernel: Some(recipe.name()),
                weight_bits,
                activation_bits: Some(*bits),
                why_float: None,
            },
        })
    }
}
