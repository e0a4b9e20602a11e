//! A convolution or dense layer with packed weights, and whatever has been fused into its output.

use std::sync::Arc;

use demitasse_kernels::{
    Activation, Activations, Affine, Convolution, Epilogue, Filters, Method, Outputs,
};

use super::geometry::convolve;
use super::{Geometry, Weights};
use crate::context::Context;
use crate::error::Result;
use crate::ops::levels::{Grid, Thresholds, check_reach};
use crate::ops::{List, Operand, Operator, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Inputs: the activations, and then the residual if one was added. The result is
/// `finish(sum * scale + bias + residual * residual_scale)`, with three numbers for each filter.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    geometry: Geometry,
    weights: Arc<Weights>,
    input: Input,
    /// In double precision, so that folding several operators rounds only once.
    terms: Vec<[f64; 3]>,
    has_residual: bool,
    finish: Option<Finish>,
    /// The largest magnitude of a float input for which `finish` is known to hold.
    input_reach: f32,
    /// `terms` and `finish`, as the kernel takes them.
    epilogue: Epilogue,
}

#[derive(Clone, Debug)]
enum Input {
    Floats(WhyFloat),
    Levels { bits: u32, filters: Arc<Filters> },
}

/// The last thing that a layer does to a value.
#[derive(Clone, Debug)]
pub(crate) enum Finish {
    Clamp(f32, f32),
    Quantize(Thresholds),
}

/// Why a layer does not run on an integer kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WhyFloat {
    Weights,
    Input,
    ChannelScales,
    Padding,
    Range,
}

impl WhyFloat {
    fn describe(self) -> &'static str {
        match self {
            Self::Weights => {
                "its weights are not signed 8-bit multiples of one step for each filter"
            }
            Self::Input => "its input is not known to lie on one grid of 256 levels or fewer",
            Self::ChannelScales => {
                "its input's scale differs between the channels that one filter reads"
            }
            Self::Padding => "its padding is not a multiple of its input's scale",
            Self::Range => "its input's codes or its sums are too large for the integer kernels",
        }
    }
}

/// How a layer runs.
pub(crate) struct Report {
    pub kernel: &'static str,
    pub microkernel: Option<String>,
    pub weight_bits: Option<u32>,
    pub activation_bits: Option<u32>,
    pub why_float: Option<&'static str>,
}

impl Layer {
    /// A layer from floats to floats.
    pub(crate) fn new(geometry: Geometry, weights: Weights) -> Self {
        let input = Input::Floats(if weights.codes.is_some() {
            WhyFloat::Input
        } else {
            WhyFloat::Weights
        });
        let terms = vec![[1.0, 0.0, 0.0]; weights.shape.filters];
        let epilogue = epilogue(&terms, None);
        Self {
            geometry,
            weights: Arc::new(weights),
            input,
            terms,
            has_residual: false,
            finish: None,
            input_reach: f32::INFINITY,
            epilogue,
        }
    }

    pub(crate) fn has_quantized_weights(&self) -> bool {
        self.weights.codes.is_some()
    }

    /// This layer, taking levels on `grid` in place of the floats that they stand for. The input's
    /// shape, if it is known, helps to choose how the weights are packed.
    pub(crate) fn on_levels(&self, grid: &Grid, input: Option<&[usize]>) -> Result<Self, WhyFloat> {
        let (shape, codes) =
            (self.weights.shape, self.weights.codes.as_ref().ok_or(WhyFloat::Weights)?);
        let input_step =
            |filter: usize| grid.step(filter / (shape.filters / shape.groups) * shape.channels);
        let is_even = |group: &[f32]| group.iter().all(|&step| step == group[0]);
        if !grid.steps.chunks(shape.channels.max(1)).all(is_even) {
            return Err(WhyFloat::ChannelScales);
        }
        let coding = grid.coding(self.geometry.pad()).ok_or(WhyFloat::Padding)?;
        let placed = input.and_then(|input| self.geometry.place(input, shape).ok());
        let outputs = placed.map_or(Outputs::Any, |(axes, output)| {
            Outputs::of(output.iter().rev().skip(1).product(), axes)
        });
        let filters = self.weights.for_levels(coding, outputs).ok_or(WhyFloat::Range)?;
        let layer = self.edited(|layer| {
            layer.input = Input::Levels { bits: grid.bits(), filters };
            for (filter, [scale, ..]) in layer.terms.iter_mut().enumerate() {
                *scale *= f64::from(codes.steps[filter]) * f64::from(input_step(filter));
            }
        });
        layer.has_finite_terms().then_some(layer).ok_or(WhyFloat::Range)
    }

    /// This layer, adding for itself the zeros that were `added` before and after each axis of its input.
    pub(crate) fn after_padding(&self, added: &[[usize; 2]]) -> Option<Self> {
        Some(Self { geometry: self.geometry.absorbing(added)?, ..self.clone() })
    }

    /// Gives a new layer a bias for each filter, or none if `bias` is empty.
    pub(crate) fn with_bias(&self, bias: &[f32]) -> Self {
        self.edited(|layer| {
            layer.terms.iter_mut().zip(bias).for_each(|(terms, &bias)| terms[1] = bias.into())
        })
    }

    pub(crate) fn in_float_because(&self, reason: WhyFloat) -> Self {
        Self { input: Input::Floats(reason), ..self.clone() }
    }

    /// This layer, followed by `y * scale + bias`, which `affine` gives for each filter.
    pub(crate) fn then_affine(&self, affine: impl Fn(usize) -> (f64, f64)) -> Option<Self> {
        self.then(|layer| {
            for (filter, terms) in layer.terms.iter_mut().enumerate() {
                let (scale, bias) = affine(filter);
                *terms = terms.map(|term| term * scale);
                terms[1] += bias;
            }
        })
    }

    /// This layer, plus a second input: floats, or levels on `grid`.
    pub(crate) fn then_add(&self, grid: Option<&Grid>) -> Option<Self> {
        self.then(|layer| {
            layer.has_residual = true;
            for (filter, [_, bias, residual_scale]) in layer.terms.iter_mut().enumerate() {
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
        self.then(|layer| (layer.finish, layer.input_reach) = (Some(finish), input_reach))
    }

    /// How large the inputs may be for no result to pass `reach`, which the epilogue cannot check.
    /// `None` if ordinary inputs might not do.
    fn input_reach(&self, reach: f32) -> Option<f32> {
        const ORDINARY: f32 = 1e10;

        // Half is left for the roundings.
        let room = |[scale, bias, _]: &[f64; 3]| {
            (f64::from(reach) / 2.0 - bias.abs()) / scale.abs().max(1.0)
        };
        let largest_sum = self.terms.iter().map(room).fold(f64::INFINITY, f64::min);
        match self.input {
            _ if self.has_residual => None,
            Input::Levels { .. } => (largest_sum > u32::MAX.into()).then_some(f32::INFINITY),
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
        self.terms.as_flattened().iter().all(|&term| (term as f32).is_finite())
    }

    fn edited(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut layer = self.clone();
        edit(&mut layer);
        layer.epilogue = epilogue(&layer.terms, layer.finish.as_ref());
        layer
    }

    pub(crate) fn report(&self) -> Report {
        let weight_bits = self.weights.bits();
        match &self.input {
            Input::Floats(why) => Report {
                kernel: "float",
                microkernel: Some(self.weights.float_microkernel()),
                weight_bits,
                activation_bits: None,
                why_float: Some(why.describe()),
            },
            Input::Levels { bits, filters } => {
                let kernel = match filters.method() {
                    Method::Lookup => "low-bit lookup",
                    Method::Popcount => "low-bit popcount",
                    Method::Integer => "integer",
                    Method::Depthwise => "depthwise",
                    Method::Float => "float",
                };
                Report {
                    kernel,
                    microkernel: Some(filters.kernel_name()),
                    weight_bits,
                    activation_bits: Some(*bits),
                    why_float: None,
                }
            }
        }
    }
}

fn epilogue(terms: &[[f64; 3]], finish: Option<&Finish>) -> Epilogue {
    let (activation, thresholds) = match finish {
        None => (Activation::NONE, None),
        Some(&Finish::Clamp(low, high)) => (Activation::Clamp(low, high), None),
        Some(Finish::Quantize(thresholds)) => {
            (thresholds.activation(terms.len()), Some(thresholds))
        }
    };
    let affine = |(filter, terms): (usize, &[f64; 3])| {
        let sign = thresholds.map_or(1.0, |thresholds| thresholds.sign(filter));
        let [scale, bias, residual_scale] = terms.map(|term| term as f32 * sign);
        Affine { scale, bias, residual_scale }
    };
    Epilogue::new(&terms.iter().enumerate().map(affine).collect::<Vec<_>>(), activation)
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
        let dtype =
            if let Some(Finish::Quantize(_)) = self.finish { DType::U8 } else { DType::F32 };
        single(TensorType {
            dtype,
            shape: self.geometry.place(inputs[0].shape, self.weights.shape)?.1,
        })
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        if let Input::Floats(_) = self.input {
            check_reach(inputs[0].values(), self.input_reach)?;
        }
        let conv = Convolution {
            axes: self.geometry.place(inputs[0].shape(), self.weights.shape)?.0,
            input: activations(inputs[0]),
            filters: match &self.input {
                Input::Floats(_) => self.weights.for_floats(),
                Input::Levels { filters, .. } => filters,
            },
            epilogue: &self.epilogue,
            residual: inputs.get(1).copied().map(activations),
        };
        let saw_nan = convolve(cx, conv, &mut outputs[0])?;
        match &self.finish {
            Some(Finish::Quantize(thresholds)) => thresholds.check(saw_nan),
            _ => Ok(()),
        }
    }

    fn own_bytes(&self) -> usize {
        // The epilogue has the terms again, as floats.
        let terms = size_of_val(self.terms.as_slice()) * 3 / 2;
        terms + self.finish.as_ref().map_or(0, |finish| self.bytes_for(finish))
    }
}
