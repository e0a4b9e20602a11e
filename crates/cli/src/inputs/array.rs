//! Fitting arrays to a model's input, where only one reading makes sense.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use demitasse::{Port, Tensor};

use crate::budget::Budget;
use crate::numbers::{self, is_integer};
use crate::remarks::note_once;

/// What one file gives to one input.
pub(crate) type Part<'a> = (&'a Path, Tensor);

pub(crate) fn fit(
    array: Tensor,
    port: &Port,
    budget: Budget,
    notes: &mut Vec<String>,
) -> Result<Tensor> {
    convert(with_batch_axis(array, port)?, port, budget, notes)
}

/// Changes the width of floats or of integers. Integers never become floats: they could be raw
/// pixels, whose scale only the user knows.
fn convert(array: Tensor, port: &Port, budget: Budget, notes: &mut Vec<String>) -> Result<Tensor> {
    let (name, given) = (port.name(), array.dtype());
    let Some(wanted) = port.dtype().filter(|&wanted| wanted != given) else {
        return Ok(array);
    };
    ensure!(
        (given.is_float() && wanted.is_float()) || (is_integer(given) && is_integer(wanted)),
        "input {name:?} is {given}, but the model takes {wanted}"
    );
    budget.check_tensor(wanted, array.shape())?;
    note_once(notes, format!("converted input {name:?} from {given} to {wanted}"));
    numbers::collect(wanted, array.shape(), numbers::numbers(&array))
        .with_context(|| format!("input {name:?}"))
}

fn with_batch_axis(array: Tensor, port: &Port) -> Result<Tensor> {
    let Some(declared) = port.shape() else {
        return Ok(array);
    };
    let mut shape = array.shape().to_vec();
    if shape.len() + 1 == declared.len() {
        shape.insert(0, 1);
    }
    if fits(declared, &shape) {
        return Ok(array.reshape(&shape)?);
    }
    let advice = match shape[..] {
        [n, h, w, c] if fits(declared, &[n, c, h, w]) => {
            "; the array has its channels last (NHWC), and the model needs them first (NCHW)"
        }
        [n, c, h, w] if fits(declared, &[n, h, w, c]) => {
            "; the array has its channels first (NCHW), and the model needs them last (NHWC)"
        }
        _ => "",
    };
    bail!(
        "input {:?} has shape {:?}, but the model takes {port}{advice}",
        port.name(),
        array.shape()
    )
}

/// The first axis is left for the model to check, since several files may make up one batch.
fn fits(declared: &[Option<usize>], shape: &[usize]) -> bool {
    let axis_fits = |(axis, (&declared, &size)): (usize, (&Option<usize>, &usize))| {
        declared.is_none_or(|declared| declared == size || axis == 0)
    };
    declared.len() == shape.len() && declared.iter().zip(shape).enumerate().all(axis_fits)
}

/// Joins the parts of a batch along the first axis, if there are any.
pub(crate) fn join(parts: &[Part]) -> Result<Option<Tensor>> {
    let [(first_path, first), _, ..] = parts else {
        return Ok(parts.first().map(|(_, tensor)| tensor.clone()));
    };
    let Some((_, sample_shape)) = first.shape().split_first() else {
        bail!("several files are given, but {first_path:?} has no axis to join them along");
    };
    let mut samples = 0usize;
    for (path, part) in parts {
        ensure!(
            part.dtype() == first.dtype() && part.shape().get(1..) == Some(sample_shape),
            "{path:?} gives {} {:?} and {first_path:?} gives {} {:?}, so they cannot form a batch",
            part.dtype(),
            part.shape(),
            first.dtype(),
            first.shape()
        );
        samples = samples.saturating_add(part.shape()[0]);
    }
    let mut batch = Tensor::zeros(first.dtype(), &[&[samples], sample_shape].concat())?;
    let (mut view, mut start) = (batch.view_mut(), 0);
    for bytes in parts.iter().map(|(_, part)| part.as_bytes()) {
        view.as_bytes_mut()[start..][..bytes.len()].copy_from_slice(bytes);
        start += bytes.len();
    }
    Ok(Some(batch))
}
