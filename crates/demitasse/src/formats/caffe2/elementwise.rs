//! Imports the elementwise operators: their two ways to broadcast, and what they may overwrite.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{
    BinaryGradient, Elu, EluGradient, Fit, HardSigmoid, HardSigmoidGradient, Pow, ReluN,
    ReluNGradient, Scale, SumLike,
};
use crate::ops::{Operator, exactly};
use crate::tensor::Tensor;

/// What an input of a unary operator's gradient is. Their order varies from one to the next.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Blob {
    X,
    Y,
    DY,
}

pub(super) fn binary(node: &mut Builder, op: impl Operator) -> Result<Value> {
    let operands = operands(node)?;
    node.add(op, &operands)
}

/// `A` and `B`, in shapes that broadcast by NumPy's rules.
fn operands(node: &mut Builder) -> Result<[Value; 2]> {
    let [a, b] = exactly(&node.inputs()?)?;
    if is_legacy(node)? {
        return Ok([a, align(node.must_not_overwrite(0, 1)?, b, a)?]);
    }
    Ok(match (node.overwrites(0, 0), node.overwrites(0, 1)) {
        (true, false) => [node.add(Fit::Result, &[a, b])?, b],
        (false, true) => [a, node.add(Fit::Result, &[b, a])?],
        _ => [a, b],
    })
}

pub(super) fn pow(node: &mut Builder) -> Result<Value> {
    node.ignore(&["exponent", "broadcast", "axis", "axis_str"]);
    if node.input_count() == 1 {
        let exponent = Tensor::scalar(node.required("exponent", Builder::float)?);
        let operands = [node.input(0)?, node.constant(exponent)];
        return node.add(Pow, &operands);
    }
    if is_legacy(node)? {
        return binary(node, Pow);
    }
    ensure!(legacy_axis(node)?.is_none(), Value, "an axis is given, but broadcast is not 1");
    let [base, exponent] = exactly(&node.inputs()?)?;
    let exponent = node.add(Fit::Shape, &[exponent, base])?;
    node.add(Pow, &[base, exponent])
}

pub(super) fn scale(node: &mut Builder) -> Result<Value> {
    node.apply(Scale { factor: node.float("scale")?.unwrap_or(1.0) })
}

pub(super) fn sum_reduce_like(node: &mut Builder) -> Result<Value> {
    // A gradient gets the attributes of its forward operator.
    node.ignore(&["broadcast"]);
    let [a, b] = exactly(&node.inputs()?)?;
    let aligned = align(node.must_not_overwrite(0, 1)?, b, a)?;
    let sums = node.add(SumLike, &[a, aligned])?;
    node.add(Fit::Size, &[sums, b])
}

pub(super) fn binary_gradient(node: &mut Builder, op: BinaryGradient) -> Result<Value> {
    let mut inputs: [Value; 3] = exactly(&node.inputs()?)?;
    gradients(node, op, &mut inputs)
}

pub(super) fn div_gradient(node: &mut Builder) -> Result<Value> {
    let mut inputs = match *node.inputs()? {
        // An older form, in which the quotient lends its shape to the dividend.
        [b, c, dc] => [dc, c, b, c],
        ref inputs => exactly(inputs)?,
    };
    gradients(node, BinaryGradient::DivGivenResult, &mut inputs)
}

/// `inputs` start with `dC`, `A` and `B`.
fn gradients(node: &mut Builder, op: BinaryGradient, inputs: &mut [Value]) -> Result<Value> {
    let (a, b, is_legacy) = (inputs[1], inputs[2], is_legacy(node)?);
    if is_legacy {
        inputs[2] = align(node, b, a)?;
    }
    let mut outputs = node.add_several(op, inputs, 2)?;
    if is_legacy {
        outputs[1] = node.add(Fit::Size, &[outputs[1], b])?;
    }
    node.outputs(&outputs)
}

/// The gradient of a unary operator, whose inputs are `order`. It has the shape of `X` or `Y`.
pub(super) fn gradient(node: &mut Builder, op: impl Operator, order: &[Blob]) -> Result<Value> {
    let operands = gradient_operands(node, order)?;
    node.add(op, &operands)
}

/// `dY`, `X` and `Y`. If one of the last two is not given, the other stands in for it: the formula
/// reads at most its sign.
fn gradient_operands(node: &mut Builder, order: &[Blob]) -> Result<[Value; 3]> {
    let (inputs, count) = (node.inputs()?, order.len());
    ensure!(
        inputs.len() == count,
        Value,
        "the number of inputs is {}, but must be {count}",
        inputs.len()
    );
    let find = |blob| order.iter().position(|&given| given == blob).map(|index| inputs[index]);
    let x = find(Blob::X).or(find(Blob::Y)).expect("a gradient reads X or Y");
    let mut fit = |blob| match find(blob) {
        Some(value) if value != x => node.add(Fit::Size, &[value, x]),
        _ => Ok(x),
    };
    Ok([fit(Blob::DY)?, x, fit(Blob::Y)?])
}

pub(super) fn elu(node: &mut Builder) -> Result<Value> {
    node.apply(elu_settings(node)?)
}

pub(super) fn elu_gradient(node: &mut Builder) -> Result<Value> {
    let Elu { alpha } = elu_settings(node)?;
    gradient(node, EluGradient { alpha }, &[Blob::Y, Blob::DY])
}

fn elu_settings(node: &Builder) -> Result<Elu> {
    Ok(Elu { alpha: node.float("alpha")?.unwrap_or(1.0) })
}

pub(super) fn hard_sigmoid(node: &mut Builder) -> Result<Value> {
    node.apply(hard_sigmoid_settings(node)?)
}

pub(super) fn hard_sigmoid_gradient(node: &mut Builder) -> Result<Value> {
    let HardSigmoid { alpha, beta } = hard_sigmoid_settings(node)?;
    gradient(node, HardSigmoidGradient { alpha, beta }, &[Blob::Y, Blob::DY])
}

fn hard_sigmoid_settings(node: &Builder) -> Result<HardSigmoid> {
    let (alpha, beta) = (node.float("alpha")?.unwrap_or(0.2), node.float("beta")?.unwrap_or(0.5));
    Ok(HardSigmoid { alpha, beta })
}

pub(super) fn relu_n(node: &mut Builder) -> Result<Value> {
    node.apply(relu_n_settings(node)?)
}

pub(super) fn relu_n_gradient(node: &mut Builder) -> Result<Value> {
    let ReluN { n } = relu_n_settings(node)?;
    gradient(node, ReluNGradient { n }, &[Blob::Y, Blob::DY])
}

fn relu_n_settings(node: &Builder) -> Result<ReluN> {
    Ok(ReluN { n: node.float("n")?.unwrap_or(6.0) })
}

fn is_legacy(node: &Builder) -> Result<bool> {
    node.ignore(&["axis", "axis_str"]);
    Ok(node.flag("broadcast")?.unwrap_or(false))
}

/// `b`, in the shape in which NumPy's rules stretch it over `a` as the legacy ones do.
fn align(node: &mut Builder, b: Value, a: Value) -> Result<Value> {
    node.add(Fit::Legacy { axis: legacy_axis(node)? }, &[b, a])
}

/// The axis that `axis` or `axis_str` names. Writers spell "not given" as -1 and as "".
fn legacy_axis(node: &Builder) -> Result<Option<i64>> {
    let axis = node.int("axis")?.filter(|&axis| axis != -1);
    let Some(letter) = node.string("axis_str")?.filter(|letter| !letter.is_empty()) else {
        return Ok(axis);
    };
    if let Some(axis) = axis {
        bail!(Value, "axis is {axis} and axis_str is {letter:?}, but only one may be given");
    }
    let order = node.string("order")?.unwrap_or("NCHW");
    match order.find(letter).filter(|_| letter.len() == 1) {
        Some(position) => Ok(Some(position as i64)),
        None => bail!(Value, "axis_str is {letter:?}, but must be one letter of {order:?}"),
    }
}
