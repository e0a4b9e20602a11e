//! Imports the operators that are a whole attention: ONNX's, and those of ONNX Runtime's optimizer.

use super::builder::Builder;
use super::dynamic;
use crate::error::{Error, Result, bail, ensure};
use crate::graph::Value;
use crate::ops::attention::{
    Attention, AttentionScores, Form, HeadLayout, Masked, PaddingBias, Scoring, Stage,
};
use crate::ops::elementwise::{Add, Mul, Sub};
use crate::ops::layers::MatMul;
use crate::ops::shape::{Concat, Gather, MeasureBy, ReshapeBy, Split, Transpose, Unsqueeze};
use crate::tensor::{Shape, Tensor};

const NAMES: [&str; 3] = ["queries", "keys", "values"];

/// ONNX's own.
pub(super) fn standard(node: &mut Builder) -> Result<Value> {
    // The softmax is always in float32.
    node.ignore(&["softmax_precision"]);
    let mode = node.size("qk_matmul_output_mode")?.unwrap_or(0);
    let Some(&stage) = [Stage::Scaled, Stage::Capped, Stage::Masked, Stage::Weights].get(mode)
    else {
        bail!(Value, "qk_matmul_output_mode is {mode}, but must be from 0 to 3");
    };
    let reach = |name| match node.int(name)?.unwrap_or(-1) {
        size @ ..-1 => bail!(Value, "attribute {name:?} is {size}, but must be -1 or more"),
        size => Ok(usize::try_from(size).ok()),
    };
    let (before, after) = (reach("left_window_size")?, reach("right_window_size")?);
    let form = Masked {
        heads: [node.size("q_num_heads")?, node.size("kv_num_heads")?],
        before,
        after: if node.flag("is_causal")? == Some(true) { Some(0) } else { after },
        takes_short_mask: true,
        stretches_mask: node.opset < 24,
    };
    let softcap = node.float("softcap")?.filter(|&cap| cap > 0.0);
    let scale = node.float("scale")?;
    let scoring = || Scoring { scale, softcap, ..Scoring::default() };
    let (queries, past) = (node.input(0)?, past_inputs(node, 4)?);
    let Cache { keys, values, mut positions } =
        Cache::new(node, [node.input(1)?, node.input(2)?], past, form.heads[1])?;
    if let Some(lengths) = node.optional_input(6) {
        ensure!(past.is_none(), Value, "nonpad_kv_seqlen is given, so there must be no past keys");
        // The queries are the last of the keys that are in use.
        let tokens = count_tokens(node, queries, (NAMES[0], form.heads[0]))?;
        positions = node.add(Sub, &[lengths, tokens])?;
    }
    let inputs =
        [queries, keys, values, node.input_or_absent(3), positions, node.input_or_absent(6)];
    let result = node.add(Attention { form: Form::Masked(form), scoring: scoring() }, &inputs)?;
    // Unless an output needs it, this step is dropped.
    let scores = node.add(AttentionScores { form, scoring: scoring(), stage }, &inputs)?;
    node.outputs(&[result, keys, values, scores])
}

/// ONNX Runtime's `MultiHeadAttention`.
pub(super) fn multi_head(node: &mut Builder) -> Result<Value> {
    node.refuse_inputs(&[(8, "past_sequence_length"), (9, "cache_indirection")])?;
    node.refuse_outputs(3..4)?;
    let heads = count_heads(node)?;
    let mut parts = [node.input(0)?, node.input(1)?, node.input(2)?];
    if let Some(bias) = node.optional_input(3) {
        add_biases(node, &mut parts, bias, heads)?;
    }
    let past = past_inputs(node, 6)?;
    let cache = Cache::new(node, [parts[1], parts[2]], past, Some(heads))?;
    let result = attend(node, parts[0], cache, [4, 5].map(|at| node.optional_input(at)))?;
    node.outputs(&[result, cache.keys, cache.values])
}

/// ONNX Runtime's `Attention`, which starts with the product that gives the queries, keys and values.
pub(super) fn projected(node: &mut Builder) -> Result<Value> {
    node.refuse_inputs(&[(6, "past_sequence_length")])?;
    // It applies only with `do_rotary`.
    node.ignore(&["rotary_embedding_dim"]);
    let product = node.add(MatMul, &[node.input(0)?, node.input(1)?])?;
    let product =
        node.optional_input(2).map_or(Ok(product), |bias| node.add(Add, &[product, bias]))?;
    let sizes = node.sizes("qkv_hidden_sizes")?;
    attend_to_self(
        node,
        (product, sizes),
        node.optional_input(4),
        [3, 5].map(|at| node.optional_input(at)),
    )
}

/// `QAttention`, whose product is of bytes.
pub(super) fn quantized(node: &mut Builder) -> Result<Value> {
    let (input, weights) = (dynamic::operand(node, 0, 3, 6)?, dynamic::operand(node, 1, 4, 7)?);
    let product = dynamic::scaled_product(node, input, weights, 2)?;
    attend_to_self(node, (product, None), node.optional_input(8), [node.optional_input(5), None])
}

/// `product` has the queries, keys and values side by side, in these sizes or else in equal ones. The `past`
/// has the keys and then the values along its first axis, and so has the second output.
fn attend_to_self(
    node: &mut Builder,
    (product, sizes): (Value, Option<Shape>),
    past: Option<Value>,
    masks: [Option<Value>; 2],
) -> Result<Value> {
    node.require_default("do_rotary", 0)?;
    node.require_default("past_present_share_buffer", 0)?;
    let heads = count_heads(node)?;
    let sizes = MeasureBy::new(move |inputs| {
        let [_, _, channels] = inputs[0].dims("the product with the weights")?;
        let sizes = sizes.clone().unwrap_or_else(|| Shape::from_elem(channels / 3, 3));
        Ok(Tensor::vector(sizes.iter().map(|&size| size as i64).collect()))
    });
    let sizes = node.add(sizes, &[product])?;
    let parts = node.add_several(Split { axis: 2, parts: 3 }, &[product, sizes], 3)?;
    let mut half = |past, index: i64| {
        let index = node.constant(Tensor::scalar(index));
        node.add(Gather { axis: 0 }, &[past, index])
    };
    let past = past.map(|past| Ok::<_, Error>([half(past, 0)?, half(past, 1)?])).transpose()?;
    let cache = Cache::new(node, [parts[1], parts[2]], past, Some(heads))?;
    let result = attend(node, parts[0], cache, masks)?;
    if node.output_count() == 1 {
        return Ok(result);
    }
    let first_axis = node.constant(Tensor::vector(vec![0i64]));
    let keys = node.add(Unsqueeze, &[cache.keys, first_axis])?;
    let values = node.add(Unsqueeze, &[cache.values, first_axis])?;
    let present = node.add(Concat { axis: 0 }, &[keys, values])?;
    node.outputs(&[result, present])
}

/// What ONNX Runtime's operators share, once they have their queries and their cache.
fn attend(
    node: &mut Builder,
    queries: Value,
    cache: Cache,
    [mask, bias]: [Option<Value>; 2],
) -> Result<Value> {
    let (heads, hidden) =
        (Some(count_heads(node)?), node.float("mask_filter_value")?.unwrap_or(-10000.0));
    let mut bias = bias;
    if let Some(mask) = mask {
        let sizes = MeasureBy::new(move |inputs| {
            let queries = HeadLayout::new(NAMES[0], inputs[0].shape, heads)?;
            let keys = HeadLayout::new(NAMES[1], inputs[1].shape, heads)?;
            Ok(Tensor::vector(
                [queries.batch, queries.tokens, keys.tokens].map(|size| size as i64).into(),
            ))
        });
        let sizes = node.add(sizes, &[queries, cache.keys])?;
        let padding = node.add(PaddingBias { hidden }, &[mask, sizes])?;
        bias = Some(bias.map_or(Ok(padding), |bias| node.add(Add, &[padding, bias]))?);
    }
    let after = (node.flag("unidirectional")? == Some(true)).then_some(0);
    let op = Attention {
        form: Form::Masked(Masked { heads: [heads; 2], after, ..Masked::default() }),
        scoring: Scoring {
            scale: node.float("scale")?.filter(|&scale| scale != 0.0),
            ..Scoring::default()
        },
    };
    // A lone query sees every key, however many of them are new.
    let positions = MeasureBy::new(move |inputs| {
        let count = |at: usize| HeadLayout::new(NAMES[at], inputs[at].shape, heads);
        let lone = if count(0)?.tokens == 1 { count(1)?.tokens } else { 0 };
        Ok(Tensor::vector(vec![lone as i64]))
    });
    let positions = node.add(positions, &[queries, cache.keys])?;
    let (positions, none) = (node.add(Add, &[positions, cache.positions])?, node.absent());
    node.add(op, &[queries, cache.keys, cache.values, bias.unwrap_or(none), positions, none])
}

/// All the keys and values, and the position of the first new one.
#[derive(Clone, Copy)]
struct Cache {
    keys: Value,
    values: Value,
    positions: Value,
}

impl Cache {
    /// They have an axis for the heads if there is a past, or if the node gives them out.
    fn new(
        node: &mut Builder,
        mut new: [Value; 2],
        past: Option<[Value; 2]>,
        heads: Option<usize>,
    ) -> Result<Self> {
        if past.is_some() || node.output_count() > 1 {
            new = [
                by_head(node, new[0], (NAMES[1], heads))?,
                by_head(node, new[1], (NAMES[2], heads))?,
            ];
        }
        let Some(past) = past else {
            return Ok(Self {
                keys: new[0],
                values: new[1],
                positions: node.constant(Tensor::vector(vec![0i64])),
            });
        };
        Ok(Self {
            keys: node.add(Concat { axis: 2 }, &[past[0], new[0]])?,
            values: node.add(Concat { axis: 2 }, &[past[1], new[1]])?,
            positions: count_tokens(node, past[0], ("past keys", heads))?,
        })
    }
}

/// `x`, of either layout, as `[batch, heads, tokens, width]`.
fn by_head(
    node: &mut Builder,
    x: Value,
    (name, heads): (&'static str, Option<usize>),
) -> Result<Value> {
    // Where the heads come first already, the transpose moves an axis of size 1.
    let split = ReshapeBy::new(move |inputs| {
        let HeadLayout { batch, heads, tokens, width, is_by_token } =
            HeadLayout::new(name, inputs[0].shape, heads)?;
        let (first, last) = if is_by_token { (1, heads) } else { (heads, 1) };
        Ok([batch, first, tokens, last, width][..].into())
    });
    let merge = ReshapeBy::new(|inputs| {
        let [batch, first, last, tokens, width] = inputs[0].dims("the heads")?;
        Ok([batch, first * last, tokens, width][..].into())
    });
    let split = node.add(split, &[x])?;
    let moved = node.add(Transpose::Move { from: 3, to: 2 }, &[split])?;
    node.add(merge, &[moved])
}

/// Adds its part of `bias` to each of the queries, keys and values, unless its heads have their own axis.
/// Those come from a cache, and have their bias already.
fn add_biases(node: &mut Builder, parts: &mut [Value; 3], bias: Value, heads: usize) -> Result<()> {
    let sizes = MeasureBy::new(move |inputs| {
        let size = |at: usize| HeadLayout::new(NAMES[at], inputs[at].shape, Some(heads));
        let sizes = (0..3).map(|at| Ok((heads * size(at)?.width) as i64));
        sizes.collect::<Result<_>>().map(Tensor::vector)
    });
    let sizes = node.add(sizes, parts)?;
    let biases = node.add_several(Split { axis: 0, parts: 3 }, &[bias, sizes], 3)?;
    for (part, bias) in parts.iter_mut().zip(biases) {
        if node.known_rank(*part) != Some(4) {
            let factor = MeasureBy::new(|x| Ok(Tensor::scalar(f32::from(x[0].rank() == 3))));
            let factor = node.add(factor, &[*part])?;
            let bias = node.add(Mul, &[bias, factor])?;
            let aligned = ReshapeBy::new(move |inputs| {
                match (inputs[0].dims("the bias")?, inputs[1].rank()) {
                    ([len], 4) => Ok([heads, 1, len / heads][..].into()),
                    (shape, _) => Ok(shape[..].into()),
                }
            });
            let bias = node.add(aligned, &[bias, *part])?;
            *part = node.add(Add, &[*part, bias])?;
        }
    }
    Ok(())
}

/// A list with the number of tokens in `x`.
fn count_tokens(
    node: &mut Builder,
    x: Value,
    (name, heads): (&'static str, Option<usize>),
) -> Result<Value> {
    let count = MeasureBy::new(move |inputs| {
        Ok(Tensor::vector(vec![HeadLayout::new(name, inputs[0].shape, heads)?.tokens as i64]))
    });
    node.add(count, &[x])
}

fn count_heads(node: &Builder) -> Result<usize> {
    let heads = node.required("num_heads", Builder::size)?;
    ensure!(heads > 0, Value, "attribute \"num_heads\" is 0, but must be positive");
    Ok(heads)
}

/// The past keys and values, which are the input at `index` and the next.
fn past_inputs(node: &Builder, index: usize) -> Result<Option<[Value; 2]>> {
    match [index, index + 1].map(|at| node.optional_input(at)) {
        [Some(keys), Some(values)] => Ok(Some([keys, values])),
        [None, None] => Ok(None),
        _ => bail!(Value, "only one of the past keys and values is given, but they come together"),
    }
}
