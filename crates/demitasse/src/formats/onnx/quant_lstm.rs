//! Imports Brevitas's QuantLSTMCell, which despite its name runs whole sequences in one direction.
//!
//! Its inputs are the sequences, the two first states, and then for the four gates the weights of the
//! input, those of the hidden state, and the biases. Each quantizer's three parameters follow.

use super::builder::Builder;
use super::qonnx::{ROUNDING_MODES, bit_width, float_input};
use super::recurrent::{batch_first, project};
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::quantize::{CodeRange, Quant, Rounding};
use crate::ops::recurrent::{QuantLstm, Recurrent};
use crate::ops::shape::{Concat, Expand, ReshapeBy, ShapeOf, Transpose};

const GATES: usize = 4;

/// Where each group of inputs starts.
const INPUT_WEIGHTS: usize = 3;
const HIDDEN_WEIGHTS: usize = INPUT_WEIGHTS + GATES;
const BIASES: usize = HIDDEN_WEIGHTS + GATES;
const PARAMETERS: usize = BIASES + GATES;

pub(super) fn quant_lstm_cell(node: &mut Builder) -> Result<Value> {
    let quantizers = QuantLstm::QUANTIZERS.iter().map(|name| quantizer(node, name));
    let cell = QuantLstm {
        quantizers: quantizers.collect::<Result<_>>()?,
        is_coupled: node.flag("cifg")?.unwrap_or(false),
    };
    let is_reversed = node.flag("reverse_input")?.unwrap_or(false);
    let is_batch_first = node.flag("batch_first")?.unwrap_or(false);

    let x = batch_first(node, node.input(0)?, is_batch_first)?;
    let weights = joined_weights(node, INPUT_WEIGHTS)?;
    let mut inputs = vec![
        project(node, x, weights)?,
        joined_weights(node, HIDDEN_WEIGHTS)?,
        joined_biases(node)?,
        node.absent(),
        node.input(1)?,
        node.input(2)?,
    ];
    let parameters = (0..3 * cell.quantizers.len()).map(|at| float_input(node, PARAMETERS + at));
    let parameters = parameters.collect::<Result<Vec<_>>>()?;
    inputs.extend(&parameters);
    let hidden = Quant { range: cell.quantizers[0].range, rounding: Rounding::HalfEven };
    let op = Recurrent::new(cell, is_reversed, None);
    let mut outputs = node.add_several(op, &inputs, 3)?;
    // The hidden states are on their grid already. Rounding them to it again changes nothing, but
    // shows the passes that the next layer can take levels.
    if bit_width(node, PARAMETERS + 2)?.is_some_and(|bits| bits <= 8.0) {
        for output in &mut outputs[..2] {
            *output = node.add(hidden, &[&[*output], &parameters[..3]].concat())?;
        }
    }
    if !is_batch_first {
        outputs[0] = node.add(Transpose::Move { from: 1, to: 0 }, &[outputs[0]])?;
    }
    node.outputs(&outputs)
}

fn quantizer(node: &Builder, name: &str) -> Result<Quant> {
    let flag = |suffix| node.flag(&format!("{name}_{suffix}"));
    // Brevitas uses the longer spelling for one of the quantizers.
    let is_narrow = flag("narrow")?.or(flag("narrow_range")?).unwrap_or(false);
    Ok(Quant {
        range: CodeRange { is_signed: flag("signed")?.unwrap_or(true), is_narrow },
        rounding: node.choice(&format!("{name}_rounding_mode"), &ROUNDING_MODES)?,
    })
}

/// The gates' matrices from input `first` on, one below another.
fn joined_weights(node: &mut Builder, first: usize) -> Result<Value> {
    let mut parts = Vec::new();
    for index in first..first + GATES {
        let has_one_shape = ReshapeBy::check(move |inputs| {
            let (own, other) = (inputs[0].dims::<2>("a gate's matrix")?, inputs[1].shape);
            ensure!(
                own == other,
                Value,
                "input {index} has shape {own:?}, but input {first} has {other:?}"
            );
            Ok(())
        });
        parts.push(node.add(has_one_shape, &[node.input(index)?, node.input(first)?])?);
    }
    node.add(Concat { axis: 0 }, &parts)
}

/// A layer without biases has a scalar zero for each gate.
fn joined_biases(node: &mut Builder) -> Result<Value> {
    let units = node.add(ShapeOf { start: 0, end: 1 }, &[node.input(HIDDEN_WEIGHTS)?])?;
    let parts = (BIASES..PARAMETERS).map(|index| node.add(Expand, &[node.input(index)?, units]));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    node.add(Concat { axis: 0 }, &parts)
}
