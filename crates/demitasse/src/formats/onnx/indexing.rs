//! Imports the operators that read or write at the coordinates that an index holds.

use super::builder::Builder;
use crate::error::Result;
use crate::graph::Value;
use crate::ops::scatter::{Addressing, Combine, GatherAt, Scatter};

pub(super) fn gather_elements(node: &mut Builder) -> Result<Value> {
    node.apply(GatherAt(elements(node)?))
}

pub(super) fn gather_nd(node: &mut Builder) -> Result<Value> {
    node.apply(GatherAt(Addressing::Tuples { batch_axes: node.size("batch_dims")?.unwrap_or(0) }))
}

pub(super) fn scatter_elements(node: &mut Builder) -> Result<Value> {
    node.apply(Scatter { addressing: elements(node)?, combine: reduction(node)? })
}

pub(super) fn scatter_nd(node: &mut Builder) -> Result<Value> {
    node.apply(Scatter { addressing: Addressing::TUPLES, combine: reduction(node)? })
}

fn elements(node: &Builder) -> Result<Addressing> {
    Ok(Addressing::Elements { axis: node.int("axis")?.unwrap_or(0) })
}

fn reduction(node: &Builder) -> Result<Combine> {
    use Combine::*;

    let reductions = [
        ("none", Assign),
        ("add", Add),
        ("mul", Multiply),
        ("max", Max),
        ("min", Min),
        ("mean", Mean),
    ];
    node.choice("reduction", &reductions)
}
