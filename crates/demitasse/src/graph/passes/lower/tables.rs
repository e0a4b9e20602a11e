//! Values that are a pointwise function of one tensor of bytes, and so are one lookup away from it.
//!
//! The real operators are run on every byte's value. So any function between two quantizers is one
//! table, however it is spelled, with the bits that its operators give.

use std::collections::HashMap;

use super::levels::Levels;
use crate::context::Context;
use crate::error::Result;
use crate::graph::passes::have_one_shape;
use crate::graph::{Graph, Node, Value};
use crate::ops::levels::Grid;
use crate::ops::{Kind, List, Role, evaluate_one};
use crate::tensor::{DType, Tensor};

#[derive(Default)]
pub(super) struct Tables(HashMap<Value, Tabulated>);

#[derive(Clone)]
struct Tabulated {
    bytes: Value,
    /// Whether the pass has made the bytes.
    are_levels: bool,
    /// A vector, with the value for each byte that can occur.
    results: Tensor,
}

impl Tables {
    /// Tabulates a node's output, if its inputs allow.
    pub(super) fn follow(&mut self, cx: Context, graph: &mut Graph, node: &Node) -> Result<()> {
        let found = match node.op.kind() {
            Kind::DecodeRows(lookup) => match lookup.as_codes() {
                Some((codes, values)) => Some(Tabulated {
                    bytes: graph.add(&node.origin, codes, &node.inputs)?,
                    are_levels: true,
                    results: Tensor::vector(values),
                }),
                None => None,
            },
            _ => self.apply(cx, graph, node),
        };
        self.0.extend(found.map(|found| (node.outputs[0], found)));
        Ok(())
    }

    pub(super) fn has(&self, graph: &Graph, value: Value) -> bool {
        self.find(graph, value).is_some()
    }

    pub(super) fn starts_from_levels(&self, value: Value) -> bool {
        self.0.get(&value).is_some_and(|known| known.are_levels)
    }

    /// Notes that `new`, which a table gives, stands for `old`. A function of it then needs no second table.
    pub(super) fn rename(&mut self, old: Value, new: Value) {
        let known = self.0.get(&old).cloned();
        self.0.extend(known.map(|known| (new, known)));
    }

    /// Notes that `value` is computed in another way, so that its table's bytes may not be.
    pub(super) fn forget(&mut self, value: Value) {
        self.0.remove(&value);
    }

    /// The levels of a node's output, if it is tabulated and its results lie on a grid.
    pub(super) fn look_up(
        &self,
        cx: Context,
        graph: &mut Graph,
        node: &Node,
    ) -> Result<Option<Levels>> {
        let Some(Tabulated { bytes, results, .. }) = self.0.get(&node.outputs[0]) else {
            return Ok(None);
        };
        let values = results.view().values::<f32>();
        let grid = Grid::fit(cx.isa, &[values.to_vec()]);
        grid.map(|grid| Levels::translated(graph, &node.origin, *bytes, values, grid)).transpose()
    }

    fn find(&self, graph: &Graph, value: Value) -> Option<Tabulated> {
        if let Some(known) = self.0.get(&value) {
            return Some(known.clone());
        }
        if let Some(levels) = Levels::behind(graph, value) {
            return Some(Tabulated {
                bytes: levels.value,
                are_levels: true,
                results: Tensor::vector(levels.grid.shared_values()?),
            });
        }
        let dtype = graph
            .type_of(value)
            .map(|known| known.dtype)
            .filter(|dtype| matches!(dtype, DType::U8 | DType::I8))?;
        let results = Tensor::from_bytes(dtype, &[256], &Vec::from_iter(0..=u8::MAX)).ok()?;
        Some(Tabulated { bytes: value, are_levels: false, results })
    }

    fn apply(&self, cx: Context, graph: &Graph, node: &Node) -> Option<Tabulated> {
        let Role::Pointwise(_) = node.op.role() else { return None };
        let mut root = None;
        let operand = |&input: &Value| match graph.constant(input) {
            Some(constant) => constant.reshape(&[]).ok(),
            None => {
                let known = self.find(graph, input)?;
                (root.get_or_insert((known.bytes, known.are_levels)).0 == known.bytes)
                    .then_some(known.results)
            }
        };
        let operands = node.inputs.iter().map(operand).collect::<Option<List<_>>>()?;
        let (bytes, are_levels) =
            root.filter(|&(bytes, _)| have_one_shape(graph, bytes, node.outputs[0]))?;
        let results =
            evaluate_one(cx, &*node.op, &operands.iter().map(Tensor::view).collect::<List<_>>());
        Some(Tabulated { bytes, are_levels, results: results.ok()? })
    }
}
