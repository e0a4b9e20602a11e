//! Choosing the chain of monotone operators that thresholds will stand for.

use std::sync::Arc;

use super::levels::Levels;
use super::thresholds::{Chain, Link};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Origin, Value};
use crate::ops::Kind;
use crate::ops::levels::{Grid, Thresholds, ToLevels};
use crate::tensor::DType;

/// Exporters' chains are a fraction of this long.
const MAX_CHAIN: usize = 24;

/// With more levels than this, thresholds for each channel are slow to find and large to hold.
const FEW_LEVELS: usize = 16;

/// A value that is `grid` applied to the levels that `thresholds` give `source`.
pub(super) struct Staircase {
    pub source: Value,
    pub thresholds: Thresholds,
    pub grid: Grid,
}

impl Staircase {
    /// The staircase that ends at `value`, if there is one.
    pub(super) fn ending_at(cx: Context, graph: &Graph, value: Value) -> Option<Self> {
        let links = links(graph, value);
        let from = |start: usize| Self::of(cx, graph, &links[..=start], None);
        let starts: Vec<usize> = (0..links.len())
            .filter(|&start| graph.has_dtype(links[start].input(), DType::F32))
            .collect();
        let &longest = starts.last()?;
        // A value that others read is computed anyway, so the nearest such one is the best source.
        let is_start =
            |&start: &usize| start == longest || !graph.has_one_reader(links[start].input());
        let shared_first = |start: usize| {
            let shared =
                shared_start(graph, &links[..=start]).filter(|shared| starts.contains(shared));
            shared
                .and_then(from)
                .filter(|found| found.grid.levels > FEW_LEVELS)
                .or_else(|| from(start))
        };
        let (start, found) = starts
            .iter()
            .copied()
            .filter(is_start)
            .find_map(|start| Some((start, shared_first(start)?)))?;
        if found.thresholds.are_quick() {
            return Some(found);
        }
        // A bend before the quantizer spaces its thresholds unevenly, and is better left to run in float.
        let mut shorter =
            starts.iter().rev().filter(|&&other| other < start).filter_map(|&start| from(start));
        Some(shorter.find(|shorter| shorter.thresholds.are_quick()).unwrap_or(found))
    }

    /// The staircase that ends at `value`, and starts from a value whose `bounds` are known.
    pub(super) fn within(
        cx: Context,
        graph: &Graph,
        value: Value,
        bounds: impl Fn(Value) -> Option<[f32; 2]>,
    ) -> Option<Self> {
        let links = links(graph, value);
        let (start, bounds) = links
            .iter()
            .enumerate()
            .find_map(|(start, link)| Some((start, bounds(link.input())?)))?;
        Self::of(cx, graph, &links[..=start], Some(bounds))
    }

    /// Adds the node that finds the levels.
    pub(super) fn levels(self, graph: &mut Graph, origin: &Arc<Origin>) -> Result<Levels> {
        let value = graph.add(origin, ToLevels::new(self.thresholds), &[self.source])?;
        Ok(Levels { value, grid: self.grid })
    }

    fn of(cx: Context, graph: &Graph, links: &[Link], bounds: Option<[f32; 2]>) -> Option<Self> {
        let (thresholds, grid) = Chain { cx, graph, links, bounds }.search()?;
        Some(Self { source: links.last()?.input(), thresholds, grid })
    }
}

/// The monotone operators that end at `value`, from the last. They do not go back past bytes that are
/// then quantized again, for which a table is quicker, or that a bias takes off any grid.
fn links(graph: &Graph, mut value: Value) -> Vec<Link<'_>> {
    let (mut links, mut stops_at_bytes) = (Vec::new(), false);
    while let Some(link) = Link::producing(graph, value).filter(|_| links.len() < MAX_CHAIN) {
        match link.node.op.kind() {
            Kind::DequantizeLinear if stops_at_bytes => break,
            Kind::QuantizeLinear => stops_at_bytes = true,
            Kind::Add | Kind::Sub => stops_at_bytes |= link.channels > 1,
            _ => {}
        }
        value = link.input();
        links.push(link);
    }
    links
}

/// Where the links that treat all channels alike begin, if the others give the same bits without
/// thresholds. They do as steps of their own, and so does a bias in an epilogue.
fn shared_start(graph: &Graph, links: &[Link]) -> Option<usize> {
    let first = links.iter().position(|link| link.channels > 1)?;
    let follows_layer = matches!(graph.source(links.last()?.input()).0, Kind::Layer(_));
    let is_bias = first + 1 == links.len() && matches!(links[first].node.op.kind(), Kind::Add);
    first.checked_sub(1).filter(|_| is_bias || !follows_layer)
}
