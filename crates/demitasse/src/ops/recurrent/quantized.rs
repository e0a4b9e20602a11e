//! The LSTM cell of Brevitas, which quantizes every sum, gate, product and state.

use demitasse_kernels::Isa;

use super::cell::{Cell, SPARES, TimeStep, update};
use crate::error::{Result, ensure};
use crate::ops::Operand;
use crate::ops::elementwise::{Function, Sigmoid, Tanh, for_each_tile, map_floats};
use crate::ops::levels::Grid;
use crate::ops::quantize::{Quant, check_bits};
use crate::tensor::{DType, TensorView, TensorViewMut};

/// The gates are input, forget, candidate and output. The parameters are a scale, a zero point and a
/// bit width for each quantizer, each with one value or one for each unit.
#[derive(Debug)]
pub(crate) struct QuantLstm {
    /// In the order of [`Self::QUANTIZERS`].
    pub quantizers: Vec<Quant>,
    /// Whether the forget gate is a quantized 1 less the input gate.
    pub is_coupled: bool,
}

/// Places among the quantizers. A gate's number is added to the two that have one for each gate.
const HIDDEN: usize = 0;
const CELL: usize = 1;
const SUMS: usize = 2;
const GATES: usize = 6;
const CELL_TANH: usize = 10;

impl QuantLstm {
    /// What Brevitas calls the quantizers.
    pub(crate) const QUANTIZERS: [&str; 11] = [
        "output",
        "cell_state",
        "input_acc",
        "forget_acc",
        "cell_acc",
        "output_acc",
        "input_sigmoid",
        "forget_sigmoid",
        "cell_tanh",
        "output_sigmoid",
        "hidden_state_tanh",
    ];

    fn quantize(&self, step: &TimeStep, quantizer: usize, values: &[f32], out: &mut [f32]) {
        const FITS: &str = "a buffer is whole rows";

        let shape = [values.len() / step.units, step.units];
        let x = TensorView::new(&shape, values).expect(FITS);
        let [scale, zero_point, bits] = [0, 1, 2].map(|at| step.parameters[3 * quantizer + at]);
        let out = &mut TensorViewMut::new(&shape, out).expect(FITS);
        let (quant, isa) = (&self.quantizers[quantizer], step.cx.isa);
        for_each_tile(step.cx.serial(), &[x, scale, zero_point, bits], out, &|tiles, out| {
            quant.apply(isa, tiles, out);
        });
    }
}

impl Cell for QuantLstm {
    fn name(&self) -> &'static str {
        "QuantLSTM"
    }

    fn gates(&self) -> usize {
        4
    }

    fn states(&self) -> usize {
        2
    }

    fn hidden_grid(&self, isa: Isa, parameters: &[Option<TensorView>]) -> Option<Grid> {
        let scalar = |at: usize| {
            let known = parameters[3 * HIDDEN + at].filter(|known| known.dtype() == DType::F32)?;
            if let &[value] = known.values::<f32>() { Some(value) } else { None }
        };
        let (scale, zero_point, bits) = (scalar(0)?, scalar(1)?, scalar(2)?);
        let range = self.quantizers[HIDDEN].range;
        if !(1.0..=8.0).contains(&bits) || bits.fract() != 0.0 {
            return None;
        }
        let (low, high) = range.bounds(bits);
        let is_bipolar = range.is_signed && bits == 1.0;
        let codes =
            if is_bipolar { (-1..=1).step_by(2) } else { (low as i32..=high as i32).step_by(1) };
        let values = Vec::from_iter(codes.map(|code| (code as f32 - zero_point) * scale));
        values.iter().all(|value| value.is_finite()).then(|| Grid::fit(isa, &[values]))?
    }

    fn check_types(&self, parameters: &[Operand], units: usize) -> Result<()> {
        for (at, parameter) in parameters.iter().enumerate() {
            let (quantizer, shape) = (Self::QUANTIZERS[at / 3], parameter.shape);
            let part = ["scale", "zero point", "bit width"][at % 3];
            let name = format!("the {part} of {quantizer}");
            parameter.require_dtype(&name, &[DType::F32])?;
            let last = shape.last().copied().unwrap_or(1);
            ensure!(
                shape.len() <= 2 && parameter.len() == last && [1, units].contains(&last),
                Value,
                "{name} has shape {shape:?}, but must be one value, or a row of {units}"
            );
        }
        Ok(())
    }

    fn check_values(&self, parameters: &[TensorView]) -> Result<()> {
        let mut quantizers = Self::QUANTIZERS.iter().zip(parameters.chunks(3));
        quantizers.try_for_each(|(name, parts)| {
            check_bits("the bit width", parts[2]).map_err(|error| error.within(name))
        })
    }

    fn advance(
        &self,
        step: &TimeStep,
        states: &mut [f32],
        spares: [&mut [f32]; SPARES],
    ) -> Result<()> {
        let [raw, input, other, kept] = spares;
        let (hidden, cell) = states.split_at_mut(raw.len());
        let isa = step.cx.isa;
        let open = |gate: usize, function: &dyn Function, raw: &mut [f32], out: &mut [f32]| {
            step.sum(gate, raw);
            self.quantize(step, SUMS + gate, raw, out);
            map_floats(isa, function, out, raw);
            self.quantize(step, GATES + gate, raw, out);
        };

        open(0, &Sigmoid, raw, input);
        if self.is_coupled {
            raw.fill(1.0);
            self.quantize(step, GATES, raw, other);
            update(other, input, |one, input| one - input);
        } else {
            open(1, &Sigmoid, raw, other);
        }
        update(other, cell, |forget, cell| forget * cell);
        self.quantize(step, CELL, other, kept);

        open(2, &Tanh, raw, other);
        update(other, input, |candidate, input| candidate * input);
        self.quantize(step, CELL, other, raw);
        update(raw, kept, |added, kept| added + kept);
        self.quantize(step, CELL, raw, cell);

        open(3, &Sigmoid, raw, other);
        map_floats(isa, &Tanh, cell, raw);
        self.quantize(step, CELL_TANH, raw, kept);
        update(kept, other, |value, output| value * output);
        self.quantize(step, HIDDEN, kept, hidden);
        Ok(())
    }
}
