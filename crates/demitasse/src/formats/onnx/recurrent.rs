//! Imports RNN, GRU and LSTM. Each direction becomes a product with the input, which is a layer like
//! any other, and a loop over the steps.

use std::sync::Arc;

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::List;
use crate::ops::elementwise::{self as function, Add, Function};
use crate::ops::layers::{Linear, MatMul, ROUNDING_SPAN};
use crate::ops::quantize::DequantizeLinear;
use crate::ops::recurrent::{Activation, Cell, Gru, Lstm, Recurrent, Rnn};
use crate::ops::shape::{Concat, ReshapeBy, Split, Squeeze, Transpose, Unsqueeze};
use crate::tensor::Tensor;

pub(super) fn rnn(node: &mut Builder) -> Result<Value> {
    layer(node, None, ["Tanh"], |[activation]| Rnn(activation))
}

pub(super) fn gru(node: &mut Builder) -> Result<Value> {
    let resets_product = node.int("linear_before_reset")?.unwrap_or(0) != 0;
    layer(node, None, ["Sigmoid", "Tanh"], |[gate, candidate]| Gru {
        gate,
        candidate,
        resets_product,
    })
}

pub(super) fn lstm(node: &mut Builder) -> Result<Value> {
    rounding_lstm(node, None)
}

fn rounding_lstm(node: &mut Builder, span: Option<usize>) -> Result<Value> {
    let is_coupled = node.flag("input_forget")?.unwrap_or(false);
    layer(node, span, ["Sigmoid", "Tanh", "Tanh"], |[gate, candidate, output]| Lstm {
        gate,
        candidate,
        output,
        is_coupled,
    })
}

/// An LSTM whose weights are bytes, `[directions, inputs, sums]`. It lets its layers round their inputs.
pub(super) fn quantized_lstm(node: &mut Builder) -> Result<Value> {
    for (index, parameters) in [(1, 8), (2, 10)] {
        let codes = node.input(index)?;
        let mut aligned = |at| {
            let rule = ReshapeBy::new(|inputs| {
                match (inputs[0].shape, inputs[1].dims::<3>("a tensor of weights")?) {
                    (&[own], [directions, ..]) if own == directions => Ok([own, 1, 1][..].into()),
                    (&[own, len], [directions, _, sums]) if [own, len] == [directions, sums] => {
                        Ok([own, 1, len][..].into())
                    }
                    (shape, [directions, _, sums]) => bail!(
                        Value,
                        "a scale or a zero point has shape {shape:?}, but must have [{directions}] or [{directions}, {sums}]"
                    ),
                }
            });
            node.add(rule, &[node.input(at)?, codes])
        };
        let operands = [codes, aligned(parameters)?, aligned(parameters + 1)?];
        let weights = node.add(DequantizeLinear, &operands)?;
        let weights = node.add(Transpose::Move { from: 2, to: 1 }, &[weights])?;
        node.replace_input(index, weights);
    }
    rounding_lstm(node, Some(ROUNDING_SPAN))
}

/// `defaults` names a direction's activations, and `make` gives its cell. `span` is as in [`Linear`].
fn layer<const N: usize, C: Cell>(
    node: &mut Builder,
    span: Option<usize>,
    defaults: [&str; N],
    make: impl Fn([Activation; N]) -> C,
) -> Result<Value> {
    let choices =
        [("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let reversals = node.choice("direction", &choices)?;
    let (count, is_batch_first) = (reversals.len(), node.flag("layout")?.unwrap_or(false));
    let activations = activations(node, &defaults.repeat(count))?;
    let cells: Vec<C> = activations.as_chunks().0.iter().cloned().map(make).collect();
    let (gates, states) = (cells[0].gates(), cells[0].states());

    let x = batch_first(node, node.input(0)?, is_batch_first)?;
    let weights = by_direction(node, node.input(1)?, ("W", 3), 0, count)?;
    let recurrent = recurrent_weights(node, gates)?;
    let recurrent = by_direction(node, recurrent, ("R", 3), 0, count)?;
    let biases = biases(node)?;
    let biases = biases.map(|biases| by_direction(node, biases, ("B", 2), 0, count)).transpose()?;
    let none = node.absent();
    let lengths = node.optional_input(4).unwrap_or(none);
    let state_axis = usize::from(is_batch_first);
    let mut later_inputs = Vec::new();
    for (index, name) in (5..).zip(["initial_h", "initial_c"]).take(states) {
        later_inputs.push(match node.optional_input(index) {
            Some(state) => by_direction(node, state, (name, 3), state_axis, count)?,
            None => List::from_elem(none, count),
        });
    }
    if states == 2
        && let Some(peepholes) = node.optional_input(7)
    {
        later_inputs.push(by_direction(node, peepholes, ("P", 2), 0, count)?);
    }

    let mut results = Vec::new();
    for (direction, (cell, &is_reversed)) in cells.into_iter().zip(reversals).enumerate() {
        let mut bias = none;
        let mut projected = match span {
            Some(_) => node.add(Linear { span }, &[x, weights[direction]])?,
            None => project(node, x, weights[direction])?,
        };
        if let Some(biases) = &biases {
            let halves = node.add_several(Split { axis: 0, parts: 2 }, &[biases[direction]], 2)?;
            (projected, bias) = (node.add(Add, &[projected, halves[0]])?, halves[1]);
        }
        let mut inputs = vec![projected, recurrent[direction], bias, lengths];
        inputs.extend(later_inputs.iter().map(|input| input[direction]));
        let op = Recurrent::new(cell, is_reversed, span);
        results.push(node.add_several(op, &inputs, 1 + states)?);
    }

    let mut outputs = List::new();
    for index in 0..=states {
        let parts: List<Value> = results.iter().map(|result| result[index]).collect();
        outputs.push(stack(node, &parts, if index == 0 { 2 } else { state_axis })?);
    }
    if !is_batch_first {
        outputs[0] = node.add(Transpose::Move { from: 0, to: 2 }, &[outputs[0]])?;
    }
    node.outputs(&outputs)
}

/// Sequences as `[batch, steps, features]`.
pub(super) fn batch_first(node: &mut Builder, x: Value, is_so_already: bool) -> Result<Value> {
    let x = node.add(ReshapeBy::check(|x| x[0].dims::<3>("the input").map(drop)), &[x])?;
    if is_so_already { Ok(x) } else { node.add(Transpose::Move { from: 1, to: 0 }, &[x]) }
}

/// The product of every step's input with `weights`, which have a row for each sum.
pub(super) fn project(node: &mut Builder, x: Value, weights: Value) -> Result<Value> {
    let weights = node.add(Transpose::Axes([1, 0][..].into()), &[weights])?;
    node.add(MatMul, &[x, weights])
}

/// R, checked against `hidden_size`.
fn recurrent_weights(node: &mut Builder, gates: usize) -> Result<Value> {
    let stated = node.size("hidden_size")?;
    let fits = ReshapeBy::check(move |inputs| {
        let shape @ [_, rows, columns] = inputs[0].dims("R")?;
        let units = stated.unwrap_or(columns);
        ensure!(
            columns == units && units.checked_mul(gates) == Some(rows),
            Value,
            "R has shape {shape:?}, but must have {units} columns, and {gates} times as many rows"
        );
        Ok(())
    });
    node.add(fits, &[node.input(2)?])
}

/// B, checked against W, since a sum with the wrong one might broadcast.
fn biases(node: &mut Builder) -> Result<Option<Value>> {
    let Some(biases) = node.optional_input(3) else { return Ok(None) };
    let fits = ReshapeBy::check(|inputs| {
        let (shape @ [_, len], [_, rows, _]) = (inputs[0].dims("B")?, inputs[1].dims("W")?);
        ensure!(
            len == 2 * rows,
            Value,
            "B has shape {shape:?}, but must have two columns for each of W's {rows} rows"
        );
        Ok(())
    });
    node.add(fits, &[biases, node.input(1)?]).map(Some)
}

/// Each direction's part of an input, which must have `count` of them along `axis`.
fn by_direction(
    node: &mut Builder,
    input: Value,
    (name, rank): (&'static str, usize),
    axis: usize,
    count: usize,
) -> Result<List<Value>> {
    let fits = ReshapeBy::check(move |inputs| {
        let shape = inputs[0].shape;
        ensure!(
            shape.len() == rank && shape[axis] == count,
            Value,
            "{name} has shape {shape:?}, but must have rank {rank}, and size {count} on axis {axis} for the directions"
        );
        Ok(())
    });
    let input = node.add(fits, &[input])?;
    // Stored codes pass through a reshape, but not through a split.
    let parts = match count {
        1 => List::from_elem(input, 1),
        parts => node.add_several(Split { axis: axis as i64, parts }, &[input], parts)?,
    };
    let axes = node.constant(Tensor::vector(vec![axis as i64]));
    parts.into_iter().map(|part| node.add(Squeeze, &[part, axes])).collect()
}

/// Joins the directions' results along a new axis.
fn stack(node: &mut Builder, parts: &[Value], axis: usize) -> Result<Value> {
    let axes = node.constant(Tensor::vector(vec![axis as i64]));
    let parts = parts.iter().map(|&part| node.add(Unsqueeze, &[part, axes]));
    match &parts.collect::<Result<List<Value>>>()?[..] {
        &[only] => Ok(only),
        both => node.add(Concat { axis: axis as i64 }, both),
    }
}

/// The activations of all directions. Those with settings take them in turn from two lists.
fn activations(node: &Builder, defaults: &[&str]) -> Result<Vec<Activation>> {
    let names = node.strings("activations")?.unwrap_or_else(|| defaults.to_vec());
    let (given, needed) = (names.len(), defaults.len());
    // The specification's own default for RNN has two names, whatever the direction.
    ensure!(
        given == needed || (given, needed) == (2, 1),
        Value,
        "attribute \"activations\" has {given} names, but must have {needed}"
    );
    let clip = node.float("clip")?;
    if let Some(limit) = clip {
        ensure!(limit > 0.0, Value, "attribute \"clip\" is {limit}, but must be positive");
    }
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().iter().copied();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().iter().copied();
    let activation = |(name, default): (&&str, &&str)| {
        let function = function_named(name, &mut alphas, &mut betas)?;
        Ok(Activation {
            function,
            clip,
            is_default: clip.is_none() && name.eq_ignore_ascii_case(default),
        })
    };
    names.iter().zip(defaults).map(activation).collect()
}

/// A setting that the lists lack is the default of the operator with that name, if there is one.
fn function_named(
    name: &str,
    alphas: &mut impl Iterator<Item = f32>,
    betas: &mut impl Iterator<Item = f32>,
) -> Result<Arc<dyn Function>> {
    let mut alpha = |default| alphas.next().unwrap_or(default);
    Ok(match &*name.to_ascii_lowercase() {
        "relu" => Arc::new(function::Relu),
        "sigmoid" => Arc::new(function::Sigmoid),
        "softplus" => Arc::new(function::Softplus),
        "softsign" => Arc::new(function::Softsign),
        "tanh" => Arc::new(function::Tanh),
        "elu" => Arc::new(function::Elu { alpha: alpha(1.0) }),
        "leakyrelu" => Arc::new(function::LeakyRelu { alpha: alpha(0.01) }),
        "thresholdedrelu" => Arc::new(function::ThresholdedRelu { alpha: alpha(1.0) }),
        "hardsigmoid" => {
            Arc::new(function::HardSigmoid { alpha: alpha(0.2), beta: betas.next().unwrap_or(0.5) })
        }
        known @ ("affine" | "scaledtanh") => match (known, alphas.next().zip(betas.next())) {
            (_, None) => bail!(Value, "activation {name:?} needs an alpha and a beta"),
            ("affine", Some((alpha, beta))) => Arc::new(function::Affine { alpha, beta }),
            (_, Some((alpha, beta))) => Arc::new(function::ScaledTanh { alpha, beta }),
        },
        _ => bail!(Unsupported, "activation {name:?} is not one that ONNX lists for these layers"),
    })
}
