//! Folding the operators that follow a layer into it. Each method gives `None` if the layer cannot take one.

use std::sync::Arc;

use super::finish::{Bend, Finish, Terms};
use super::input_format::{InputFormat, Span};
use super::layer::Layer;
use crate::ops::levels::Grid;

impl Layer {
    /// This layer, giving its sums as floats, if it gives them as integers.
    pub(crate) fn then_cast(&self) -> Option<Self> {
        matches!(self.finish.as_deref(), Some(Finish::KeepIntegers))
            .then(|| self.edited(|layer| layer.finish = None))
    }

    /// This layer, times a further input that has one number or one for each filter.
    pub(crate) fn then_scale(&self) -> Option<Self> {
        let is_bare = !self.has_input_scale
            && !self.has_residual
            && self.terms.iter().all(|terms| terms.bias == 0.0);
        (self.weights.takes_bytes() && is_bare)
            .then(|| self.then(|layer| layer.has_input_scale = true))?
    }

    /// This layer, followed by `y * scale + bias`, which `affine` gives for each filter.
    pub(crate) fn then_affine(&self, affine: impl Fn(usize) -> (f64, f64)) -> Option<Self> {
        self.then_linear(|layer| {
            let (all, mut bend) = layer.terms_mut();
            for (filter, terms) in all.iter_mut().enumerate() {
                let (scale, bias) = affine(filter);
                if bend.as_ref().is_none_or(|bend| bend.precedes_residual) {
                    terms.residual_scale *= scale;
                }
                let last = bend.as_mut().map_or(terms, |bend| &mut bend.terms[filter]);
                last.scale *= scale;
                last.bias = last.bias * scale + bias;
            }
        })
    }

    /// This layer, plus a second input: floats, or levels on `grid`.
    pub(crate) fn then_add(&self, grid: Option<&Grid>) -> Option<Self> {
        self.then_linear(|layer| {
            layer.has_residual = true;
            let (all, mut bend) = layer.terms_mut();
            bend.iter_mut().for_each(|bend| bend.precedes_residual = true);
            for (filter, terms) in all.iter_mut().enumerate() {
                let (first, gap, step) = grid
                    .map_or((0, 1, 1.0), |grid| (grid.first, grid.gap, grid.step(filter).into()));
                terms.residual_scale = f64::from(gap) * step;
                bend.as_mut().map_or(terms, |bend| &mut bend.terms[filter]).bias +=
                    f64::from(first) * step;
            }
        })
        .filter(|_| !self.has_residual)
    }

    /// This layer, with each filter's negative results multiplied by its `slope`.
    pub(crate) fn then_bend(&self, slope: impl Fn(usize) -> f32) -> Option<Self> {
        let slopes = Vec::from_iter((0..self.weights.shape.filters).map(slope));
        let terms = slopes.iter().map(|slope| slope.is_finite().then_some(Terms::IDENTITY));
        let bend = Bend { terms: terms.collect::<Option<_>>()?, slopes, precedes_residual: false };
        self.then_finish(Finish::Bend(bend))
    }

    /// The memory that `finish` would add to this layer.
    pub(crate) fn bytes_for(&self, finish: &Finish) -> usize {
        match finish {
            Finish::KeepIntegers | Finish::Clamp(..) => 0,
            Finish::Bend(bend) => 2 * size_of_val(&*bend.terms),
            Finish::Quantize(thresholds) => {
                thresholds.bytes_with_epilogue(self.weights.shape.filters)
            }
        }
    }

    /// This layer, followed by `finish`. Only a bend can be followed by more.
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
        let largest_sum = self.terms().map(|terms| room(&terms)).fold(f64::INFINITY, f64::min);
        match self.input {
            _ if self.has_residual => None,
            InputFormat::Dynamic(Span::Tensor) => None,
            InputFormat::Levels { .. } => {
                // The sums of blocks have been scaled.
                let largest = f64::from(u32::MAX) * f64::from(self.weights.bound).max(1.0);
                (largest_sum > largest).then_some(f32::INFINITY)
            }
            InputFormat::Float(_) | InputFormat::Dynamic(Span::Block(_)) => {
                let gain = f64::from(self.weights.bound) * self.weights.shape.filter_len() as f64;
                let pad = self.geometry.pad().unwrap_or(0.0).abs();
                Some((largest_sum / (gain + 1.0)) as f32).filter(|&limit| limit > pad.max(ORDINARY))
            }
        }
    }

    fn then(&self, edit: impl FnOnce(&mut Self)) -> Option<Self> {
        self.finish.is_none().then(|| self.edited(edit)).filter(Self::has_finite_terms)
    }

    /// Like [`Self::then`], for what may also follow a bend.
    fn then_linear(&self, edit: impl FnOnce(&mut Self)) -> Option<Self> {
        let is_open = self.finish.is_none() || self.bend().is_some();
        is_open.then(|| self.edited(edit)).filter(Self::has_finite_terms)
    }

    fn terms_mut(&mut self) -> (&mut [Terms], Option<&mut Bend>) {
        let bend = match self.finish.as_mut().map(Arc::make_mut) {
            Some(Finish::Bend(bend)) => Some(bend),
            _ => None,
        };
        (Arc::make_mut(&mut self.terms), bend)
    }
}
