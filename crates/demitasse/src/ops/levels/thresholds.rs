//! Turning floats into levels.

use std::sync::atomic::{AtomicBool, Ordering};

use demitasse_kernels::{
    Activation, ActivationsMut, Affine, Epilogue, Expression, Isa, Quantizer, SharedQuantizer,
};

use super::Grid;
use crate::context::Context;
use crate::error::{Error, Result, Signal};
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::ops::{Kind, List, Operand, Operator, Role, SampleRule, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// The level of `x` in channel `c` is how many of `rows[c]` are at most `x * signs[c]`.
#[derive(Clone, Debug)]
pub(crate) struct Thresholds {
    /// As [`Quantizer::new`] takes them: one for each channel of the last axis, or one for all.
    pub rows: Vec<Vec<f32>>,
    /// -1 where the level falls as `x` grows, and otherwise 1.
    pub signs: Vec<f32>,
    /// Whether the quantizer gives NaN its lowest level. If not, no level is right for it.
    pub takes_nan: bool,
    /// The largest magnitude for which the rows are known to hold. It is infinite for nearly every
    /// quantizer, but not for one with an extreme scale, or one that turns an overflow into NaN.
    pub reach: f32,
}

impl Thresholds {
    pub(crate) fn sign(&self, channel: usize) -> f32 {
        self.signs[channel % self.signs.len()]
    }

    /// Thresholds halfway between the values of a `grid` with one step, for an input that is close to
    /// one of them, and so is never NaN.
    pub(crate) fn between(grid: &Grid) -> Self {
        let midpoints =
            (1..grid.levels).map(|level| grid.value(0, level - 1).midpoint(grid.value(0, level)));
        Self {
            rows: vec![midpoints.collect()],
            signs: vec![1.0],
            takes_nan: true,
            reach: f32::INFINITY,
        }
    }

    /// Whether levels take only a few operations to find.
    pub(crate) fn are_quick(&self) -> bool {
        self.rows.iter().all(|row| Quantizer::is_quick(row))
    }

    pub(crate) fn activation(&self, channels: usize) -> Activation {
        let rows = self.rows.iter().cycle().take(self.rows_for(channels));
        Activation::Quantize(Quantizer::new(&rows.collect::<Vec<_>>()))
    }

    /// Roughly the memory of these thresholds, and of an epilogue that has them for some `channels`.
    pub(crate) fn bytes_with_epilogue(&self, channels: usize) -> usize {
        /// For each channel, the epilogue also keeps two lines through the thresholds, and builds them.
        const OTHER_FLOATS: usize = 24;
        /// The epilogue's copy has spare rows, to fill a vector.
        const SPARE_ROWS: usize = 16;

        let rows = self.rows.len() + self.rows_for(channels) + SPARE_ROWS;
        let thresholds = rows.saturating_mul(self.rows.first().map_or(0, Vec::len));
        thresholds
            .saturating_add(channels.saturating_mul(OTHER_FLOATS))
            .saturating_mul(size_of::<f32>())
    }

    /// How many rows an epilogue of some `channels` keeps.
    fn rows_for(&self, channels: usize) -> usize {
        if self.rows.len() == 1 { 1 } else { channels }
    }

    /// Gives up on levels if a kernel met a NaN that has none.
    pub(crate) fn check(&self, saw_nan: AtomicBool) -> Result<()> {
        match saw_nan.into_inner() && !self.takes_nan {
            true => Err(Error::from_signal(Signal::HasNoLevel)),
            false => Ok(()),
        }
    }
}

/// Gives up on levels if some value has a larger magnitude than `reach`.
pub(crate) fn check_reach(values: &[f32], reach: f32) -> Result<()> {
    match reach.is_finite() && values.iter().fold(false, |beyond, x| beyond | (x.abs() > reach)) {
        true => Err(Error::from_signal(Signal::HasNoLevel)),
        false => Ok(()),
    }
}

/// Applies thresholds to a float tensor.
#[derive(Debug)]
pub(crate) struct ToLevels {
    pub thresholds: Thresholds,
    /// The same, as a function that can be fused with others, if it is one.
    function: Option<Quantize>,
    epilogue: Epilogue,
    /// The epilogue's channels: the tensor's, repeated if that fills the vectors better.
    period: usize,
}

impl ToLevels {
    pub(crate) fn new(thresholds: Thresholds) -> Self {
        let period = match thresholds.rows.len() {
            1 => 64,
            channels if channels < 64 && !channels.is_multiple_of(16) => channels * 16,
            channels => channels,
        };
        let terms: Vec<Affine> = (0..period)
            .map(|channel| Affine { scale: thresholds.sign(channel), ..Affine::IDENTITY })
            .collect();
        let epilogue = Epilogue::new(&terms, thresholds.activation(period));
        Self { function: Quantize::new(&thresholds), epilogue, thresholds, period }
    }

    /// Takes values from channel 0 on. Returns whether a NaN was given a level that it should not have.
    pub(super) fn quantize(&self, isa: Isa, values: &[f32], levels: &mut [u8]) -> bool {
        let Some(function) = &self.function else {
            return self.epilogue.apply(isa, values, ActivationsMut::Levels(levels));
        };
        function.levels(isa, values, levels);
        false
    }
}

impl Operator for ToLevels {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        single(TensorType::new(DType::U8, x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, saw_nan) = (inputs[0].values::<f32>(), AtomicBool::new(false));
        check_reach(x, self.thresholds.reach)?;
        cx.sized_for(x.len() / 6).for_each_share(
            outputs[0].as_bytes_mut(),
            self.period,
            |row, levels| {
                let x = &x[row * self.period..][..levels.len()];
                if self.quantize(cx.isa, x, levels) {
                    saw_nan.store(true, Ordering::Relaxed);
                }
            },
        );
        self.thresholds.check(saw_nan)
    }

    fn own_bytes(&self) -> usize {
        self.thresholds.bytes_with_epilogue(self.period)
    }

    fn role(&self) -> Role<'_> {
        self.function.as_ref().map_or(Role::General, |function| Role::Pointwise(function))
    }

    fn kind(&self) -> Kind<'_> {
        Kind::ToLevels(&self.thresholds)
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.when(inputs[0].rank() > 1 || self.thresholds.rows.len() == 1)
    }
}

/// The levels of floats.
#[derive(Debug)]
pub(super) struct Quantize(pub SharedQuantizer);

impl Quantize {
    /// `None` unless the thresholds are one row, and give any float its level.
    pub(super) fn new(thresholds: &Thresholds) -> Option<Self> {
        let [row] = &thresholds.rows[..] else { return None };
        let is_total = thresholds.takes_nan && thresholds.reach.is_infinite();
        is_total.then(|| Self(SharedQuantizer::new(row, thresholds.sign(0))))
    }

    pub(super) fn levels(&self, isa: Isa, values: &[f32], levels: &mut [u8]) {
        self.0.apply(isa, Expression::Floats(values), levels);
    }
}

impl Function for Quantize {
    fn result_type(&self, _operands: &[DType]) -> Result<DType> {
        Ok(DType::U8)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        self.levels(isa, operands[0].values(), out.values());
    }
}
