//! Imports the scatters.

use super::builder::Builder;
use crate::error::Result;
use crate::graph::Value;
use crate::ops::scatter::{Addressing, Combine, Scatter, ScatterGradient, ScatterWeightedSum};

pub(super) fn rows(node: &mut Builder) -> Result<Value> {
    node.apply(Scatter::rows(node.flag("overwrite")?.unwrap_or(true)))
}

pub(super) fn rows_gradient(node: &mut Builder) -> Result<Value> {
    node.ignore(&["overwrite"]);
    node.apply_several(ScatterGradient::ROWS)
}

pub(super) fn nd_add(node: &mut Builder) -> Result<Value> {
    node.apply(Scatter::ND_ADD)
}

pub(super) fn nd_add_gradient(node: &mut Builder) -> Result<Value> {
    node.apply_several(ScatterGradient::ND_ADD)
}

pub(super) fn assign(node: &mut Builder) -> Result<Value> {
    let op = Scatter { addressing: Addressing::FlatRows, combine: Combine::Assign };
    node.must_overwrite(0, 0)?.apply(op)
}

pub(super) fn weighted_sum(node: &mut Builder) -> Result<Value> {
    node.must_overwrite(0, 0)?.apply(ScatterWeightedSum)
}
