//! Imports the operators of decoders: rotary embeddings, attention with a cache, and their norms.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::attention::{Attention, Form, Heads, Scoring};
use crate::ops::decoder::{ExtendCache, Pairs, Rotary, TrimCache};
use crate::ops::elementwise::{Add, Mul};
use crate::ops::normalize::{LayerNorm, RmsNorm};
use crate::ops::shape::ReshapeBy;
use crate::ops::{Operand, Operator};
use crate::tensor::Tensor;

pub(super) fn rms_normalization(node: &mut Builder) -> Result<Value> {
    // The sums are always in double precision.
    node.ignore(&["stash_type"]);
    let norm = RmsNorm {
        axis: node.int("axis")?.unwrap_or(-1),
        epsilon: node.float("epsilon")?.unwrap_or(1e-5),
    };
    let x = checked_input(node, &[(1, "the scale")])?;
    let normalized = node.add(norm, &[x])?;
    node.add(Mul, &[normalized, node.input(1)?])
}

pub(super) fn skip_rms_normalization(node: &mut Builder) -> Result<Value> {
    after_skip(node, 3, |node, sum, epsilon| {
        let normalized = node.add(RmsNorm { axis: -1, epsilon }, &[sum])?;
        node.add(Mul, &[normalized, node.input(2)?])
    })
}

pub(super) fn skip_layer_normalization(node: &mut Builder) -> Result<Value> {
    after_skip(node, 4, |node, sum, epsilon| {
        let inputs =
            Vec::from_iter([sum, node.input(2)?].into_iter().chain(node.optional_input(3)));
        Ok(node.add_several(LayerNorm { axis: -1, epsilon }, &inputs, 3)?[0])
    })
}

/// Normalizes the sum of the first two inputs and any `bias`. That sum is the fourth output.
fn after_skip(
    node: &mut Builder,
    bias: usize,
    normalize: fn(&mut Builder, Value, f32) -> Result<Value>,
) -> Result<Value> {
    let x = checked_input(node, &[(1, "the skip"), (2, "the scale"), (bias, "the bias")])?;
    let mut sum = node.add(Add, &[x, node.input(1)?])?;
    if let Some(bias) = node.optional_input(bias) {
        sum = node.add(Add, &[sum, bias])?;
    }
    let result = normalize(node, sum, node.float("epsilon")?.unwrap_or(1e-12))?;
    node.refuse_outputs(1..3)?;
    node.outputs(&[result, result, result, sum])
}

/// The first input, checked against those `others` that the node has, by position and name. A sum or
/// a product broadcasts both ways, but these must not enlarge the input.
fn checked_input(node: &mut Builder, others: &[(usize, &'static str)]) -> Result<Value> {
    let given = others.iter().filter_map(|&(at, name)| node.optional_input(at).zip(Some(name)));
    let (others, names): (Vec<Value>, Vec<&str>) = given.unzip();
    let x = node.input(0)?;
    if others.is_empty() {
        return Ok(x);
    }
    let fits = ReshapeBy::check(move |inputs| {
        let x = inputs[0].shape;
        for (Operand { shape, .. }, name) in inputs[1..].iter().zip(&names) {
            let mut sizes = shape.iter().rev().zip(x.iter().rev());
            ensure!(
                shape.len() <= x.len() && sizes.all(|(&own, &size)| own == size || own == 1),
                Value,
                "{name} has shape {shape:?}, but must broadcast to the input's, {x:?}"
            );
        }
        Ok(())
    });
    node.add(fits, &[&[x], &others[..]].concat())
}

/// An activation, after any bias.
pub(super) fn biased(node: &mut Builder, activation: impl Operator) -> Result<Value> {
    let x = checked_input(node, &[(1, "the bias")])?;
    let x = node.optional_input(1).map_or(Ok(x), |bias| node.add(Add, &[x, bias]))?;
    node.add(activation, &[x])
}

pub(super) fn rotary_embedding(node: &mut Builder) -> Result<Value> {
    let inputs = [node.input(0)?, node.input(1)?, node.input(2)?, node.input_or_absent(3)];
    node.add(Rotary { is_standard: true, ..rotary(node)? }, &inputs)
}

/// ONNX Runtime's has the positions second.
pub(super) fn microsoft_rotary_embedding(node: &mut Builder) -> Result<Value> {
    node.require_default("is_packed_batching", 0)?;
    let scale = node.float("scale")?.unwrap_or(1.0);
    ensure!(scale == 1.0, Unsupported, "attribute \"scale\" is {scale}, but must be 1");
    node.add(rotary(node)?, &[node.input(0)?, node.input(2)?, node.input(3)?, node.input(1)?])
}

fn rotary(node: &Builder) -> Result<Rotary> {
    let count = |name| node.size(name).map(|count| count.filter(|&count| count > 0));
    Ok(Rotary {
        pairing: pairing(node, "interleaved")?,
        heads: count("num_heads")?,
        channels: count("rotary_embedding_dim")?,
        is_standard: false,
    })
}

fn pairing(node: &Builder, attribute: &str) -> Result<Pairs> {
    Ok(if node.flag(attribute)?.unwrap_or(false) { Pairs::Neighbours } else { Pairs::Halves })
}

pub(super) fn group_query_attention(node: &mut Builder) -> Result<Value> {
    let [queries, keys] =
        [node.required("num_heads", Builder::size)?, node.required("kv_num_heads", Builder::size)?];
    ensure!(
        queries > 0 && queries.is_multiple_of(keys),
        Value,
        "num_heads is {queries}, but must be a positive multiple of kv_num_heads, which is {keys}"
    );
    for (name, default) in [("causal", 1), ("qk_output", 0), ("kv_cache_bit_width", 0)] {
        node.require_default(name, default)?;
    }
    for name in ["k_quant_type", "v_quant_type"] {
        node.choice(name, &[("NONE", ())])?;
    }
    // They apply only to inputs that are refused.
    node.ignore(&["k_norm_epsilon", "q_norm_epsilon", "qk_norm_epsilon"]);
    let window = node.int("local_window_size")?.unwrap_or(-1);
    ensure!(
        window == -1 || window > 0,
        Value,
        "local_window_size is {window}, but must be positive or -1"
    );
    let heads = Heads { queries, keys };
    let attention = Attention {
        form: Form::Batch { heads, window: usize::try_from(window).ok() },
        scoring: Scoring {
            scale: node.float("scale")?.filter(|&scale| scale != 0.0),
            softcap: node.float("softcap")?.filter(|&cap| cap > 0.0),
            ..Scoring::default()
        },
    };
    let is_windowed = node.flag("sliding_window_cache")?.unwrap_or(false);
    if is_windowed {
        ensure!(
            window > 0,
            Value,
            "sliding_window_cache is 1, so local_window_size must be positive"
        );
        let has_bias = node.optional_input(10).is_some();
        ensure!(!has_bias, Unsupported, "sliding_window_cache is 1, so there must be no bias");
    }
    let window = is_windowed.then_some(window as usize);
    let extend = ExtendCache { heads, pairing: pairing(node, "rotary_interleaved")?, window };
    // A smooth softmax has a sink of 0.
    let sinks = match node.int("smooth_softmax")? {
        Some(1) => node.input_or(11, Tensor::scalar(0f32)),
        _ => node.input_or_absent(11),
    };
    let mut inputs = Vec::from_iter((0..11).map(|index| node.input_or_absent(index)));
    let rotates = node.flag("do_rotary")?.unwrap_or(false);
    for index in [0, 5, 6].into_iter().chain(if rotates { 7..9 } else { 0..0 }) {
        node.input(index)?;
    }
    if !rotates {
        inputs[7..10].fill(node.absent());
    }
    let (extended, bias) = (node.add_several(extend, &inputs, 4)?, inputs[10]);
    let result = node.add(attention, &[&extended[..], &[bias, sinks]].concat())?;
    let mut present = |part: usize| match window {
        Some(window) => node
            .add(TrimCache { window }, &[extended[part], extended[3], inputs[2 + part], inputs[5]]),
        None => Ok(extended[part]),
    };
    let outputs = [result, present(1)?, present(2)?];
    node.outputs(&outputs)
}
