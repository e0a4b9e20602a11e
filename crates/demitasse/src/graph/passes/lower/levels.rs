//! A float value of the graph that is held as levels.

use std::sync::Arc;

use crate::error::Result;
use crate::graph::{Graph, Origin, Value};
use crate::ops::levels::{Grid, Table};
use crate::ops::{Kind, List};
use crate::tensor::{DType, Tensor};

#[derive(Clone)]
pub(super) struct Levels {
    /// The bytes.
    pub value: Value,
    pub grid: Grid,
}

impl Levels {
    /// The levels behind `floats`, if it has been lowered.
    pub(super) fn behind(graph: &Graph, floats: Value) -> Option<Self> {
        let (Kind::FromLevels(grid), &[value, ..]) = graph.source(floats) else { return None };
        Some(Self { value, grid: grid.clone() })
    }

    /// The levels on `grid` of `values[byte]`, for each of some `bytes`.
    pub(super) fn translated(
        graph: &mut Graph,
        origin: &Arc<Origin>,
        bytes: Value,
        values: &[f32],
        grid: Grid,
    ) -> Result<Self> {
        let table = std::array::from_fn(|byte| {
            values.get(byte).map_or(byte, |&value| grid.level(0, value)) as u8
        });
        let is_same = graph.has_dtype(bytes, DType::U8) && table.into_iter().eq(0..=u8::MAX);
        Ok(Self {
            value: if is_same { bytes } else { graph.add(origin, Table(table), &[bytes])? },
            grid,
        })
    }

    /// Adds the node that turns the levels into floats.
    pub(super) fn floats(self, graph: &mut Graph, origin: &Arc<Origin>) -> Result<Value> {
        let mut inputs = List::from_slice(&[self.value]);
        if self.grid.steps.len() > 1 {
            inputs.push(graph.add_constant(Tensor::vector(self.grid.steps.clone())));
        }
        graph.add(origin, self.grid, &inputs)
    }
}
