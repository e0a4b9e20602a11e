//! Choosing how each layer rounds its input, from what the samples show.

use std::collections::{BTreeMap, VecDeque};

use super::noise::{Histogram, SpanNoise};
use super::progress::Progress;
use super::samples::{self, Batch};
use super::weight_tensor::WeightTensor;
use crate::context::Context;
use crate::error::Result;
use crate::formats::rewrite::{Document, Editor, Product};
use crate::runtime::Model;
use crate::tensor::Tensor;

/// The noise that rounding to bytes may add to a convolution's output, which is 2.5% of its length.
const BYTE_NOISE: f64 = 6e-4;
/// The same for a whole model's outputs, as a multiple of what one layer may add.
const LAYERS_OF_NOISE: f64 = 4.0;
/// A dense layer's input stays exact if even the shortest spans make more noise than this, which is rare.
const SPOILED_SPAN_NOISE: f64 = 1e-2;
/// Dense layers take longer spans for as long as those make less noise than this. More noise means a few large
/// channels, whose weights long blocks would blur too.
const LONG_SPAN_NOISE: f64 = 2e-4;

/// The widths of weights and of activations that the user has asked for.
#[derive(Clone, Copy)]
pub(super) struct RequestedBits {
    pub weights: u32,
    pub activations: u32,
}

impl RequestedBits {
    /// The most noise for an input of so many `bits`. Beside narrow weights, more goes unnoticed.
    fn noise_limit(self, bits: u32) -> f64 {
        // Each bit less makes four times the noise.
        let beside_weights = 0.6 / 4f64.powi(self.weights.max(3) as i32);
        (BYTE_NOISE * 4f64.powi((u8::BITS - bits) as i32)).max(beside_weights)
    }

    /// The most error in a model's outputs, if its weights alone cause `of_weights`.
    pub(super) fn error_limit(self, of_weights: f64) -> f64 {
        of_weights + of_weights.max(LAYERS_OF_NOISE * self.noise_limit(self.activations))
    }
}

#[derive(Clone, Copy)]
enum Rounding {
    /// To bytes, with scales that are found at run time.
    Spans,
    Levels {
        range: [f32; 2],
        bits: u32,
    },
}

/// One value that layers read, which are either all dense or all convolutions.
struct Input<'a> {
    name: &'a str,
    products: Vec<Product>,
    /// The places of their weights among the tensors.
    tensors: Vec<usize>,
    gains: Vec<f32>,
    /// The ways to round it, from the finest, each with its noise.
    choices: Vec<(Rounding, f64)>,
    /// How many of the last choices are passed over.
    relaxed: usize,
}

impl Input<'_> {
    /// `None` if it stays exact.
    fn choice(&self) -> Option<(Rounding, f64)> {
        self.choices.iter().rev().nth(self.relaxed).copied()
    }
}

/// How all layers round.
#[derive(Default)]
pub(super) struct Roundings<'a> {
    inputs: Vec<Input<'a>>,
    /// The most inputs of any dense layer that share a scale, if that is more than usual.
    span: Option<usize>,
}

/// A model, and the samples to run it on.
#[derive(Clone, Copy)]
pub(super) struct Observer<'a> {
    pub model: &'a Model,
    pub batches: &'a [Batch],
    pub progress: &'a Progress<'a>,
}

impl<'a> Roundings<'a> {
    /// Also tells the `tensors` what their codes must suit.
    pub(super) fn choose(
        cx: Context,
        document: &'a Document,
        tensors: &mut [WeightTensor],
        requested: RequestedBits,
        observer: Observer,
    ) -> Result<Self> {
        let mut inputs = list_inputs(document, tensors, observer.model)?;
        cx.memory
            .check(2 * inputs.len() * Histogram::BYTES, "the statistics of the layers' inputs")?;
        let (dense, images): (Vec<_>, Vec<_>) =
            inputs.iter_mut().partition(|input| input.products[0].is_dense());
        let span = choose_spans(dense, tensors, observer)?;
        choose_levels(document, images, tensors, requested, observer)?;
        Ok(Self { inputs, span })
    }

    /// Whether some input has a fixed range.
    pub(super) fn has_levels(&self) -> bool {
        self.inputs.iter().any(|input| matches!(input.choice(), Some((Rounding::Levels { .. }, _))))
    }

    /// Gives as few inputs as it can more bits, or leaves them exact, until the model `is_good`, which it
    /// is not at first. Returns false if it is not good even when all are exact.
    pub(super) fn relax(&mut self, mut is_good: impl FnMut(&Self) -> Result<bool>) -> Result<bool> {
        /// How many trials go to finding the inputs that were relaxed in vain.
        const MAX_RETRIALS: usize = 14;

        let noise = |input: &Input| input.choice().map_or(-1.0, |choice| choice.1);
        for count in (0..).map(|round| 1usize << round) {
            let mut order =
                Vec::from_iter(self.inputs.iter_mut().filter(|input| input.choice().is_some()));
            if order.is_empty() {
                return Ok(false);
            }
            order.sort_by(|a, b| noise(b).total_cmp(&noise(a)));
            order.into_iter().take(count).for_each(|input| input.relaxed += 1);
            if is_good(self)? {
                break;
            }
        }
        // Often one input is to blame, and it need not be among the noisiest.
        let relaxed =
            Vec::from_iter((0..self.inputs.len()).filter(|&at| self.inputs[at].relaxed > 0));
        let mut suspects = VecDeque::from([&relaxed[..]]);
        for _ in 0..MAX_RETRIALS / 2 {
            suspects.retain(|group| group.len() > 1);
            let Some(group) = suspects.pop_front() else { break };
            for half in group.chunks(group.len().div_ceil(2)) {
                let before = Vec::from_iter(
                    half.iter().map(|&at| std::mem::take(&mut self.inputs[at].relaxed)),
                );
                if !is_good(self)? {
                    half.iter()
                        .zip(before)
                        .for_each(|(&at, relaxed)| self.inputs[at].relaxed = relaxed);
                    suspects.push_back(half);
                }
            }
        }
        Ok(true)
    }

    /// Records them in a file whose `tensors` are stored already.
    pub(super) fn store(&self, tensors: &[WeightTensor], editor: &mut Editor) {
        editor.allow_rounding(self.span);
        let exact = self.inputs.iter().filter(|input| input.choice().is_none());
        exact.flat_map(|input| &input.products).for_each(|&product| editor.keep_exact(product));
        for input in &self.inputs {
            let Some((Rounding::Levels { range, bits }, _)) = input.choice() else {
                continue;
            };
            for (&product, &tensor) in input.products.iter().zip(&input.tensors) {
                if tensors[tensor].fits_bytes() {
                    editor.quantize_input(product, range, 1 << bits);
                }
            }
        }
    }
}

fn list_inputs<'a>(
    document: &'a Document,
    tensors: &[WeightTensor],
    model: &Model,
) -> Result<Vec<Input<'a>>> {
    let mut inputs = BTreeMap::new();
    for (index, tensor) in tensors.iter().enumerate() {
        // A constant input, such as learned queries, is gone once the model is loaded.
        for product in
            tensor.products().filter(|&product| model.can_fetch(document.input_of(product)))
        {
            let (name, gains) = (document.input_of(product), tensor.gains(document, product)?);
            let new = || Input {
                name,
                products: Vec::new(),
                tensors: Vec::new(),
                gains: vec![0.0; gains.len()],
                choices: Vec::new(),
                relaxed: 0,
            };
            let input = inputs.entry((name, product.is_dense())).or_insert_with(new);
            input.gains.iter_mut().zip(gains).for_each(|(total, gain)| *total += gain);
            input.products.push(product);
            input.tensors.push(index);
        }
    }
    Ok(inputs.into_values().collect())
}

fn observe(
    observer: Observer,
    inputs: &[&mut Input],
    visit: impl FnMut(usize, &Tensor) -> Result<()>,
) -> Result<()> {
    let names = Vec::from_iter(inputs.iter().map(|input| input.name));
    if names.is_empty() {
        return Ok(());
    }
    samples::observe(observer.model, observer.batches, &names, observer.progress, visit)
}

/// The integer sums of a span are scaled once, so the longer it is, the nearer a layer comes to int8's speed.
fn choose_spans(
    inputs: Vec<&mut Input>,
    tensors: &mut [WeightTensor],
    observer: Observer,
) -> Result<Option<usize>> {
    /// The noise is a mean over rows, which a few samples settle.
    const BATCHES: usize = 8;

    let mut noises = Vec::from_iter(inputs.iter().map(|input| SpanNoise::new(&input.gains)));
    let batches = &observer.batches[..observer.batches.len().min(BATCHES)];
    observe(Observer { batches, ..observer }, &inputs, |at, value| {
        value.as_slice().map(|rows| noises[at].add(rows))
    })?;
    let mut spans = BTreeMap::new();
    for (input, noise) in inputs.into_iter().zip(noises) {
        let noises = noise.noises();
        let longest = noises.iter().rposition(|&noise| noise <= LONG_SPAN_NOISE).unwrap_or(0);
        input.choices.extend(
            (noises[0] <= SPOILED_SPAN_NOISE).then_some((Rounding::Spans, noises[longest])),
        );
        for &tensor in &input.tensors {
            let span = spans.entry(tensor).or_insert(usize::MAX);
            *span = SpanNoise::SPANS[longest].min(*span);
        }
    }
    let longest = spans.values().copied().max().filter(|&span| span > SpanNoise::SPANS[0]);
    for (tensor, span) in spans.into_iter().filter(|_| longest.is_some()) {
        tensors[tensor].span = Some(span);
    }
    Ok(longest)
}

fn choose_levels(
    document: &Document,
    mut inputs: Vec<&mut Input>,
    tensors: &mut [WeightTensor],
    requested: RequestedBits,
    observer: Observer,
) -> Result<()> {
    for input in &mut inputs {
        input.choices.push((Rounding::Spans, 0.0));
    }
    inputs.retain(|input| input.products.iter().all(|&product| document.takes_quantizer(product)));
    let histograms = measure(observer, &inputs, |_| None)?;
    let (mut uneven, mut factors) = (Vec::new(), Vec::new());
    for (input, histogram) in
        inputs.into_iter().zip(histograms).filter(|(_, histogram)| !histogram.is_discrete())
    {
        input.choices = levels(input, &histogram, tensors, requested);
        let tensor = &tensors[input.tensors[0]];
        if headroom(input, tensors, requested) < 2.0
            && histogram.knows_channels()
            && input.products.len() == 1
            && tensor.can_be_evened(document)
        {
            factors.push(histogram.evening_factors(tensor.shape[1] == 1));
            uneven.push(input);
        } else {
            settle(input, tensors, requested);
        }
    }
    let histograms = measure(observer, &uneven, |at| Some(&factors[at]))?;
    for ((input, histogram), factors) in uneven.into_iter().zip(histograms).zip(factors) {
        let evened = levels(input, &histogram, tensors, requested);
        // The factors cost a pass over the input, so they must gain much.
        if 2.0 * evened[evened.len() - 1].1 < input.choices[evened.len() - 1].1 {
            (input.choices, tensors[input.tensors[0]].factors) = (evened, Some(factors));
        }
        settle(input, tensors, requested);
    }
    Ok(())
}

fn measure<'a>(
    observer: Observer,
    inputs: &[&mut Input],
    factors: impl Fn(usize) -> Option<&'a [f32]>,
) -> Result<Vec<Histogram>> {
    let mut histograms = Vec::from_iter(
        inputs.iter().enumerate().map(|(at, input)| Histogram::new(&input.gains, factors(at))),
    );
    observe(observer, inputs, |at, value| {
        let len = value.shape().iter().skip(1).product::<usize>().max(1);
        value.as_slice()?.chunks(len).for_each(|image| histograms[at].add(image));
        Ok(())
    })?;
    Ok(histograms)
}

/// The width that an input gets unless that spoils it. No kernel gains by narrow inputs if a filter has few
/// channels, as in a first or a depthwise layer, and those suffer most.
fn wanted_bits(input: &Input, tensors: &[WeightTensor], requested: RequestedBits) -> u32 {
    const FEW_CHANNELS: usize = 8;

    if input.tensors.iter().all(|&tensor| tensors[tensor].shape[1] >= FEW_CHANNELS) {
        requested.activations
    } else {
        u8::BITS
    }
}

fn levels(
    input: &Input,
    histogram: &Histogram,
    tensors: &[WeightTensor],
    requested: RequestedBits,
) -> Vec<(Rounding, f64)> {
    let mut all_bits = vec![u8::BITS, wanted_bits(input, tensors, requested)];
    all_bits.dedup();
    let choice = |bits: u32| {
        let (range, noise) = histogram.best_range(1 << bits);
        (Rounding::Levels { range, bits }, noise)
    };
    all_bits.into_iter().map(choice).collect()
}

/// How many times its noise an input may have at the wanted width.
fn headroom(input: &Input, tensors: &[WeightTensor], requested: RequestedBits) -> f64 {
    input.choices.last().map_or(0.0, |(_, noise)| {
        requested.noise_limit(wanted_bits(input, tensors, requested)) / noise
    })
}

/// Drops the choices that are too noisy, and tells the weights how wide the input is.
fn settle(input: &mut Input, tensors: &mut [WeightTensor], requested: RequestedBits) {
    let limit = requested.noise_limit(wanted_bits(input, tensors, requested));
    input.choices.retain(|&(_, noise)| noise <= limit);
    if let Some(&(Rounding::Levels { bits, .. }, _)) = input.choices.last() {
        input.tensors.iter().for_each(|&tensor| tensors[tensor].input_bits = bits);
    }
}
