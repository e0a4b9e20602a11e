//! Joins two products with a softmax between them into one step.
//!
//! The scores may be quantized, scaled and masked, in that order. The weights may be cleared of NaN, and
//! quantized or rounded. Casts that change nothing may come anywhere.

mod masks;
mod operands;
mod scores;

use self::masks::Masks;
use self::operands::{Peeled, peel};
use self::scores::Scores;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::attention::{Attention, Form, Scoring};
use crate::ops::{Kind, List, resolve_axis};

pub(super) fn attention(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        let Some((op, operands, masks)) = find(graph, node) else { return Ok(None) };
        let keys = graph.shape_of(node.inputs[0]).and_then(|weights| weights.last().copied());
        let masks = masks.add(graph, &node.origin, keys.expect("the weights are a matrix"))?;
        let inputs = List::from_iter(operands.into_iter().chain(masks.into_iter().flatten()));
        graph.add(&node.origin, op, &inputs).map(Some)
    })
}

fn find(graph: &Graph, node: &Node) -> Option<(Attention, [Value; 3], Masks)> {
    let (Kind::MatMul, &[weights, values]) = (node.op.kind(), &node.inputs[..]) else {
        return None;
    };
    let (shape, scores) =
        (graph.shape_of(weights).filter(|shape| shape.len() >= 2)?, Scores { graph, weights });
    let (exact_weights, weights_quantizer) = match scores.before_quantizer(weights) {
        (_, None) => scores.before_rounding(weights),
        quantized => quantized,
    };
    // A quantizer need not keep the zeros that stand for NaN.
    let guarded =
        scores.before_guard(exact_weights).filter(|_| scores.before_quantizer(weights).1.is_none());
    let softmax = guarded.or_else(|| scores.producer(exact_weights))?;
    let (Kind::Softmax(op), &[masked]) = (softmax.op.kind(), &softmax.inputs[..]) else {
        return None;
    };
    let product = |scaled| {
        let (product, scale) =
            scores.before_scale(scaled).filter(|(_, scale)| scale.is_normal())?;
        let (product, quantizer) = scores.before_quantizer(product);
        let (Kind::MatMul, &[queries, keys]) = scores.source(product) else { return None };
        Some((queries, keys, quantizer, scale))
    };
    let ((queries, keys, scores_quantizer, scale), masks) = Masks::find(&scores, masked, &product)?;
    let is_matrix =
        |value| graph.shape_of(value).is_some_and(|shape| shape.len() >= 2 && !shape.contains(&0));
    let fits = [queries, keys, values].into_iter().all(is_matrix)
        && masks.fit(graph, shape)
        && resolve_axis(op.axis, shape.len()).ok()? == shape.len() - 1
        && !op.gives_logarithm;
    if !fits {
        return None;
    }
    let batch = graph.shape_of(queries)?.split_last_chunk::<2>()?.0;
    let batch = Some(batch).filter(|&batch| {
        [weights, node.outputs[0]]
            .iter()
            .all(|&other| graph.shape_of(other).is_some_and(|own| own[..own.len() - 2] == *batch))
    });
    let Peeled { source: keys, arrangement: of_keys, factor } =
        peel(graph, keys, batch, scores_quantizer.is_none().then_some(scale));
    let Peeled { source: values, arrangement: of_values, .. } = peel(graph, values, batch, None);
    let op = Attention {
        form: Form::Matrices { arrangements: [of_keys, of_values], drops_nan: guarded.is_some() },
        scoring: Scoring {
            scale: Some(factor.unwrap_or(scale)),
            softcap: None,
            quantizers: [scores_quantizer, weights_quantizer],
        },
    };
    Some((op, [queries, keys, values], masks))
}
