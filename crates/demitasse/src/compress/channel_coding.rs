//! Coding a tensor of finite weights with one codebook, and perhaps a scale for each channel.

use std::collections::HashMap;

use demitasse_kernels::largest_magnitude;

use super::codebook::{MAX_BITS, fit_codebook, nearest_codes};
use super::winograd;
use crate::context::Context;
use crate::error::Result;
use crate::formats::rewrite::{ChannelScales, Coded, Quantizer};
use crate::runtime::Options;
use crate::tensor::Tensor;

/// A scale costs as much as a float weight, so shorter channels do without.
const MIN_SCALED_CHANNEL: usize = 8;

/// How the entries of a codebook lie.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spacing {
    Free,
    /// At whole multiples of one step, up to this many from zero, as integer kernels need.
    Whole {
        reach: u8,
    },
    /// The same, as near to zero as Winograd's method on bytes needs.
    Winograd,
    /// At equal distances, around zero, as the lookup kernels need.
    Even,
}

/// Codes of at most `bits` bits that give the weights back exactly, if there are such. Each channel along
/// `axis` may have a magnitude of its own, as binary and ternary ones do.
pub(super) fn exact(weights: &Tensor, axis: usize, bits: u32) -> Option<Coded> {
    let (shape, values) = (weights.shape(), weights.view().values::<f32>());
    let plain = distinct(values, bits)
        .map(|(codebook, codes)| Coded::by_channels(shape, &codebook, &codes, None));
    let by_signs = || {
        let mut first = values
            .iter()
            .take(shape[axis + 1..].iter().product())
            .map(|value| value.abs())
            .filter(|&size| size > 0.0);
        let size = first.next();
        if plain.as_ref().is_some_and(|plain| plain.codebook().len() <= 3)
            || first.any(|other| Some(other) != size)
        {
            return None;
        }
        let scales = peaks(weights, axis);
        let (codebook, codes) = distinct(&divided(weights, Some(&scales)), bits.min(2))?;
        let are_signs = codebook.iter().all(|entry| [0.0, 1.0].contains(&entry.abs()));
        are_signs.then(|| Coded::by_channels(shape, &codebook, &codes, Some(&scales)))
    };
    [by_signs(), plain].into_iter().flatten().min_by_key(Coded::stored_bytes)
}

/// Whether the entries are whole multiples of one step that fit in bytes.
pub(super) fn is_whole(codebook: &[f32]) -> bool {
    let peak = largest_magnitude(codebook).max(f32::MIN_POSITIVE);
    let is_multiple = |multiple: f32| (multiple - multiple.round()).abs() < 1e-4;
    (1..=128u8)
        .any(|reach| codebook.iter().all(|entry| is_multiple(entry / peak * f32::from(reach))))
}

/// The same codes as [`exact`] gives without scales, with each entry moved to a whole multiple of one step.
pub(super) fn made_whole(weights: &Tensor, bits: u32, reach: u8) -> Option<Coded> {
    let (codebook, codes) = distinct(weights.view().values(), bits)?;
    let rounded = |reach: u8| {
        let step = largest_magnitude(&codebook) / f32::from(reach);
        Vec::from_iter(codebook.iter().map(|entry| (entry / step).round() * step + 0.0))
    };
    let error = |entries: &Vec<f32>| relative_squared_error(&codebook, entries);
    let entries = (1..=reach).map(rounded).min_by(|a, b| error(a).total_cmp(&error(b)))?;
    Some(Coded::by_channels(weights.shape(), &entries, &codes, None))
}

fn peaks(weights: &Tensor, axis: usize) -> ChannelScales {
    let peaks = fold_channels(weights, axis, |peak, weight| peak.max(weight.abs()));
    ChannelScales { axis, values: peaks.iter().map(|&peak| peak as f32).collect() }
}

/// The values that occur, and the place of each weight among them, if that takes at most `bits` bits.
fn distinct(weights: &[f32], bits: u32) -> Option<(Vec<f32>, Vec<u16>)> {
    let (mut codebook, mut known, mut codes) = (Vec::new(), HashMap::new(), Vec::new());
    for &weight in weights {
        // Adding zero turns -0 into 0.
        let weight = weight + 0.0;
        let code = *known.entry(weight.to_bits()).or_insert_with(|| {
            codebook.push(weight);
            codebook.len() - 1
        });
        if code >> bits != 0 {
            return None;
        }
        codes.push(code as u16);
    }
    Some((codebook, codes))
}

/// Codes of at most `bits` bits. Channels lie along `axis`, and share the codebook after scaling.
/// Each weight makes up for a share, `diffusion`, of what those before it in its channel have lost.
pub(super) fn closest(
    cx: Context,
    weights: &Tensor,
    axis: usize,
    (bits, spacing): (u32, Spacing),
    diffusion: f32,
) -> Result<Coded> {
    /// The values after scaling, their sorted copy, and the codes.
    const BYTES_FOR_EACH_WEIGHT: usize = 14;

    cx.memory.check(BYTES_FOR_EACH_WEIGHT * weights.len(), "clustering the weights")?;
    let shape = weights.shape();
    let is_scaled = shape[axis] > 1 && weights.len() / shape[axis] >= MIN_SCALED_CHANNEL;
    let mut scales = is_scaled.then(|| match spacing {
        // So few entries suit a channel's bulk, and not its peak.
        Spacing::Even => {
            let squares = fold_channels(weights, axis, |sum, weight| sum + square(weight));
            ChannelScales { axis, values: squares.iter().map(|sum| sum.sqrt() as f32).collect() }
        }
        Spacing::Winograd => {
            let filters = weights.view().values::<f32>().chunks(weights.len() / shape[axis]);
            ChannelScales {
                axis,
                values: filters
                    .map(|filter| winograd::scale(filter, winograd::reach(bits)))
                    .collect(),
            }
        }
        _ => peaks(weights, axis),
    });
    let values = divided(weights, scales.as_ref());
    let codebook = match spacing {
        Spacing::Free => fit_codebook(&values, bits),
        Spacing::Whole { reach } => {
            whole_codebook(&values, largest_magnitude(&values), bits, reach)
        }
        Spacing::Winograd if is_scaled => whole_codebook(&values, 1.0, bits, winograd::reach(bits)),
        Spacing::Winograd => {
            whole_codebook(&values, largest_magnitude(&values), bits, winograd::SAFE_REACH)
        }
        Spacing::Even => even_codebook(&values, bits),
    };
    let codes = match diffusion {
        0.0 => nearest_codes(cx, &codebook, &values),
        _ => diffused_codes(cx, &codebook, &values, shape[axis + 1..].iter().product(), diffusion),
    };
    if let Some(scales) = &mut scales {
        let mut entries = values;
        entries
            .iter_mut()
            .zip(&codes)
            .for_each(|(entry, &code)| *entry = codebook[usize::from(code)]);
        restore_lengths(scales, &Tensor::new(shape, entries)?, weights);
    }
    Ok(Coded::by_channels(shape, &codebook, &codes, scales.as_ref()))
}

/// Each channel is `len` consecutive values.
fn diffused_codes(
    cx: Context,
    codebook: &[f32],
    values: &[f32],
    len: usize,
    share: f32,
) -> Vec<u16> {
    let bounds = Vec::from_iter(codebook.windows(2).map(|pair| pair[0].midpoint(pair[1])));
    let mut codes = vec![0; values.len()];
    cx.sized_for(20 * values.len()).for_each_share(&mut codes, len, |first, codes| {
        for (codes, values) in codes.chunks_mut(len).zip(values[first * len..].chunks(len)) {
            let mut lost = 0.0;
            for (code, value) in codes.iter_mut().zip(values) {
                let nearest = bounds.partition_point(|&bound| bound < value + share * lost);
                (*code, lost) = (nearest as u16, lost + value - codebook[nearest]);
            }
        }
    });
    codes
}

/// A codebook of whole multiples of one step, of which `reach` make `top`. Up to 4 bits, a fitted codebook is
/// rounded to those. Wider ones would use so many of the multiples that they are simply evenly spaced.
fn whole_codebook(values: &[f32], top: f32, bits: u32, reach: u8) -> Vec<f32> {
    let reach =
        if bits > 4 { f32::from(reach).min(((1 << (bits - 1)) - 1) as f32) } else { reach.into() };
    let step = (top / reach).max(f32::MIN_POSITIVE);
    if bits > 4 {
        return (-reach as i32..=reach as i32).map(|multiple| multiple as f32 * step).collect();
    }
    let mut entries = Vec::from_iter(
        fit_codebook(values, bits)
            .iter()
            .map(|entry| (entry / step).round().clamp(-reach, reach) * step + 0.0),
    );
    entries.dedup();
    entries
}

/// The odd multiples of the step that suits normally distributed values best, at 1 or 2 bits.
fn even_codebook(values: &[f32], bits: u32) -> Vec<f32> {
    let deviation = (values.iter().map(|&value| square(value.into())).sum::<f64>()
        / values.len() as f64)
        .sqrt();
    let (step, top) = ((deviation * if bits == 1 { 0.8 } else { 0.5 }) as f32, (1 << bits) - 1);
    (-top..=top).step_by(2).map(|multiple| multiple as f32 * step).collect()
}

/// Scales each channel to the length that it had. Rounding to means shortens every filter, which
/// adds up over the layers of a deep network.
fn restore_lengths(scales: &mut ChannelScales, entries: &Tensor, weights: &Tensor) {
    let squares = |tensor| fold_channels(tensor, scales.axis, |sum, value| sum + square(value));
    let (wanted, found) = (squares(weights), squares(entries));
    for ((scale, wanted), found) in scales.values.iter_mut().zip(wanted).zip(found) {
        let restored = (wanted / found).sqrt() as f32;
        if restored.is_finite() {
            *scale = restored;
        }
    }
}

/// Folds the elements of each channel, starting from zero.
pub(super) fn fold_channels(
    tensor: &Tensor,
    axis: usize,
    step: impl Fn(f64, f64) -> f64,
) -> Vec<f64> {
    let shape = tensor.shape();
    let mut totals = vec![0.0; shape[axis]];
    let runs = tensor.view().values::<f32>().chunks(shape[axis + 1..].iter().product());
    for (run, channel) in runs.zip((0..shape[axis]).cycle()) {
        totals[channel] = run.iter().map(|&value| value.into()).fold(totals[channel], &step);
    }
    totals
}

fn divided(weights: &Tensor, scales: Option<&ChannelScales>) -> Vec<f32> {
    let mut values = weights.view().values::<f32>().to_vec();
    if let Some(scales) = scales {
        let divide = |value, scale| if scale == 0.0 { 0.0 } else { value / scale };
        scales.apply(weights.shape(), &mut values, divide);
    }
    values
}

/// Codes for other latent weights that `quantizer` turns into the same values, if it finds such.
pub(super) fn latent(
    weights: &Tensor,
    quantizer: &Quantizer,
    max_memory: usize,
) -> Result<Option<Coded>> {
    // A quantizer that cannot run here keeps its weights, like any other unknown operator.
    let options = Options::new().optimize(false).max_memory(max_memory);
    let Ok(model) = options.load_bytes(quantizer.model.clone()) else {
        return Ok(None);
    };
    let quantize = |weights: &Tensor| -> Result<Tensor> {
        Ok(model.run(&[(model.inputs()[0].name(), weights.view())])?.remove(0).1)
    };
    let (wanted, scales) = (quantize(weights)?, Some(&quantizer.scales));
    if wanted.shape() != weights.shape() {
        return Ok(None);
    }
    // Multiplying and dividing by the scale has disturbed the last bits of each level.
    let tidy = |level: f32| f32::from_bits(level.to_bits().wrapping_add(0x20) & !0x3f);
    let levels = Vec::from_iter(divided(&wanted, scales).into_iter().map(tidy));
    let Some((codebook, codes)) = distinct(&levels, MAX_BITS) else { return Ok(None) };
    let if_faithful = |codebook: &[f32]| -> Result<Option<Coded>> {
        let coded = Coded::by_channels(weights.shape(), codebook, &codes, scales);
        Ok((quantize(&coded.decode()?)?.as_slice::<f32>()? == wanted.as_slice::<f32>()?)
            .then_some(coded))
    };
    if let Some(coded) = if_faithful(&codebook)? {
        return Ok(Some(coded));
    }
    // Where a quantizer rounds up or down, a level is at the very edge of its own interval.
    let mut totals = vec![(0.0, 0.0); codebook.len()];
    for (&code, value) in codes.iter().zip(divided(weights, scales)) {
        let (sum, count) = &mut totals[usize::from(code)];
        (*sum, *count) = (*sum + f64::from(value), *count + 1.0);
    }
    if_faithful(&Vec::from_iter(totals.iter().map(|(sum, count)| (sum / count) as f32)))
}

/// The squared distance between the two, as a share of the squared length of `reference`.
fn relative_squared_error(reference: &[f32], other: &[f32]) -> f64 {
    let (mut error, mut length) = (0.0, 0.0);
    for (&reference, &other) in reference.iter().zip(other) {
        error += square(f64::from(reference) - f64::from(other));
        length += square(reference.into());
    }
    if length > 0.0 { error / length } else { error.min(1.0) }
}

fn square(value: f64) -> f64 {
    value * value
}
