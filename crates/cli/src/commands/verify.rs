//! `demitasse verify`.

use anyhow::{Result, ensure};
use demitasse::{Model, Options, Step, Tensor, output_cosine};

use crate::arguments::Verify;
use crate::display::Align::{Left, Right};
use crate::display::Table;
use crate::inputs::Inputs;
use crate::numbers::{Number, numbers};
use crate::remarks::Remarks;

/// Values this close, relative to the larger of them and 1, count as the same.
const TOLERANCE: f64 = 1e-4;
/// A tensor with no more distinct values than this is taken to be quantized.
const MAX_LEVELS: usize = 1 << 16;
/// Rounding ties flip far fewer of a layer's values than this.
const MAX_TIE_SHARE: f64 = 0.01;
/// Rounding a layer's input to 8 bits changes its output by less than this share of its length.
const MAX_ROUNDING_ERROR: f64 = 0.05;

pub(crate) fn verify(model: &Model, arguments: &Verify, remarks: &mut Remarks) -> Result<String> {
    let inputs = Inputs::read(model, &arguments.inputs, remarks)?;
    inputs.require_all()?;
    let options = Options::new().max_memory(model.max_memory());
    match &arguments.against {
        Some(other) => {
            let other = arguments.model.load_other(other, options)?;
            let others = Inputs::read(&other, &arguments.inputs, &mut Remarks::default())?;
            others.require_all()?;
            let (own, others) = (model.run(&inputs.views())?, other.run(&others.views())?);
            compare_outputs(&own, &others, arguments.min_cosine, remarks)
        }
        None => {
            let plain = arguments.model.load_with(options.optimize(false))?;
            let mut tallies: Vec<(String, Tally)> = Vec::new();
            model.compare_layers(&plain, &inputs.views(), |name, own, expected| {
                let known = tallies.iter().position(|(known, _)| known == name);
                let index = known.unwrap_or(tallies.len());
                tallies.extend(known.is_none().then(|| (name.into(), Tally::default())));
                tallies[index].1.add(own, expected);
            })?;
            let rounds =
                |step: &Step| step.microkernel().is_some_and(|name| name.starts_with("rounded"));
            Ok(layer_report(&tallies, model.steps(&inputs.views())?.iter().any(rounds), remarks))
        }
    }
}

/// `rounds` tells whether some layer rounds its input, which plain float does not.
fn layer_report(tallies: &[(String, Tally)], rounds: bool, remarks: &mut Remarks) -> String {
    let is_rounded = |tally: &Tally| rounds && tally.is_within(MAX_ROUNDING_ERROR);
    let mut table = Table::new([
        ("value", Left),
        ("count", Right),
        ("differ", Right),
        ("largest", Right),
        ("verdict", Left),
    ]);
    for (name, tally) in tallies {
        let verdict = match tally.differing {
            0 => "same",
            _ if tally.are_ties() => "rounding ties",
            _ if is_rounded(tally) => "8-bit inputs",
            _ => {
                remarks.failure.get_or_insert_with(|| format!("{name:?} differs from plain float"));
                "DIFFERENT"
            }
        };
        let [count, differing, largest] = tally.cells();
        table.push([name.clone(), count, differing, largest, verdict.into()]);
    }
    let summary = if tallies.iter().all(|(_, tally)| tally.differing == 0) {
        "The optimized plan agrees with plain float at every layer."
    } else if tallies.iter().all(|(_, tally)| tally.differing == 0 || tally.are_ties()) {
        "A few values on a threshold moved by one level. That is float rounding, not a fault."
    } else if tallies
        .iter()
        .all(|(_, tally)| tally.differing == 0 || tally.are_ties() || is_rounded(tally))
    {
        "The differences are those of rounding layers' inputs to 8 bits, as was asked for."
    } else {
        "Some differences are too many or too large for rounding ties."
    };
    format!(
        "each layer's input and each output, computed from the same earlier values\n{table}{summary}\n"
    )
}

fn compare_outputs(
    own: &[(String, Tensor)],
    others: &[(String, Tensor)],
    min_cosine: f64,
    remarks: &mut Remarks,
) -> Result<String> {
    ensure!(
        own.len() == others.len(),
        "the models have {} and {} outputs",
        own.len(),
        others.len()
    );
    let headings =
        ["count", "differ", "largest", "cosine", "same top"].map(|heading| (heading, Right));
    let [count, differ, largest, cosine, top] = headings;
    let mut table = Table::new([("output", Left), count, differ, largest, cosine, top]);
    for ((name, own), by_position) in own.iter().zip(others) {
        let (_, other) = others.iter().find(|other| other.0 == *name).unwrap_or(by_position);
        ensure!(
            own.shape() == other.shape(),
            "output {name:?} has shape {:?} in one model and {:?} in the other",
            own.shape(),
            other.shape()
        );
        let mut tally = Tally::default();
        tally.add(own, other);
        if tally.differing > 0 && min_cosine > 0.0 && remarks.failure.is_none() {
            remarks.failure = gross_difference(own, other, min_cosine)?
                .map(|how| format!("output {name:?} {how}; a lower --min-cosine accepts more"));
        }
        let (a, b) = (floats(own), floats(other));
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let cosine = dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt();
        let top = match *own.shape() {
            [samples, classes] if classes > 1 => {
                let best = |row: &[f64]| (0..classes).max_by(|&i, &j| row[i].total_cmp(&row[j]));
                let agreeing =
                    a.chunks(classes).zip(b.chunks(classes)).filter(|(a, b)| best(a) == best(b));
                format!("{} of {samples}", agreeing.count())
            }
            _ => String::new(),
        };
        let [count, differing, largest] = tally.cells();
        let cosine = if cosine.is_nan() { "-".into() } else { format!("{cosine:.6}") };
        table.push([name.clone(), count, differing, largest, cosine, top]);
    }
    Ok(table.to_string())
}

/// How two outputs differ, if it is by more than `min_cosine` allows.
fn gross_difference(own: &Tensor, other: &Tensor, min_cosine: f64) -> Result<Option<String>> {
    if let Some(cosine) = output_cosine(other.view(), own.view())?.filter(|&c| c < min_cosine) {
        return Ok(Some(format!(
            "has a centred cosine of {cosine:.4} with the other model's, but needs {min_cosine}"
        )));
    }
    // A cosine is blind to a factor and to an offset, and a distance is not.
    let (mut squared_error, mut own_squares, mut other_squares) = (0.0, 0.0, 0.0_f64);
    for (a, b) in floats(own).into_iter().zip(floats(other)) {
        if a.is_finite() && b.is_finite() {
            squared_error += (a - b).powi(2);
            own_squares += a * a;
            other_squares += b * b;
        } else if a != b && !(a.is_nan() && b.is_nan()) {
            return Ok(Some(format!("has {a} where the other model has {b}")));
        }
    }
    let distance = f64::sqrt(squared_error / other_squares.max(own_squares));
    // The distance between two unit vectors that have this cosine.
    let limit = (2.0 * (1.0 - min_cosine)).sqrt();
    Ok((distance > limit).then(|| {
        let [distance, limit] = [distance, limit].map(|share| 100.0 * share);
        format!(
            "differs from the other model's by {distance:.0}% of its length, but may by {limit:.0}%"
        )
    }))
}

fn floats(tensor: &Tensor) -> Vec<f64> {
    numbers(tensor).map(Number::to_f64).collect()
}

/// The gap between the levels of each channel that looks quantized. Runs of `inner` values belong
/// to the channels in turn.
fn steps(values: &[f64], channels: usize, inner: usize) -> Vec<Option<f64>> {
    let step = |channel: usize| {
        let mut levels =
            Vec::from_iter(values.chunks(inner).skip(channel).step_by(channels).flatten().copied());
        let count = levels.len();
        levels.sort_unstable_by(f64::total_cmp);
        levels.dedup();
        let gaps = levels.windows(2).map(|pair| pair[1] - pair[0]);
        gaps.min_by(f64::total_cmp).filter(|_| levels.len() <= MAX_LEVELS && levels.len() < count)
    };
    (0..channels).map(step).collect()
}

/// How two versions of a value differ, over all samples.
#[derive(Default)]
struct Tally {
    count: usize,
    differing: usize,
    largest: f64,
    /// The sums of the squares of the differences, and of the expected values.
    squares: [f64; 2],
    /// Whether some difference is more than a move to the next level of a quantized tensor.
    skips_a_level: bool,
}

impl Tally {
    fn add(&mut self, own: &Tensor, expected: &Tensor) {
        let (shape, own, expected) = (expected.shape(), floats(own), floats(expected));
        let differs = |&at: &usize| {
            let (a, b) = (own[at], expected[at]);
            let is_close = (a - b).abs() < TOLERANCE * a.abs().max(b.abs()).max(1.0);
            !(is_close || a == b || a.is_nan() && b.is_nan())
        };
        let differing: Vec<usize> = (0..own.len()).filter(differs).collect();
        self.count += own.len();
        self.squares[1] += expected
            .iter()
            .filter(|value| value.is_finite())
            .map(|value| value * value)
            .sum::<f64>();
        self.differing += differing.len();
        if differing.is_empty() {
            return;
        }
        // A quantizer has one scale, or one for each channel, and the channels come first or last.
        let inner = shape.iter().skip(2).product();
        let layouts = [(Some(&1), 1), (shape.get(1), inner), (shape.last(), 1)];
        let layouts = layouts
            .map(|(channels, inner)| (steps(&expected, *channels.unwrap_or(&1), inner), inner));
        for at in differing {
            let distance = (own[at] - expected[at]).abs();
            self.squares[0] += distance * distance;
            self.largest = std::cmp::max_by(self.largest, distance, f64::total_cmp);
            let mut steps =
                layouts.iter().filter_map(|(steps, inner)| steps[at / inner % steps.len()]);
            self.skips_a_level |= !steps.any(|step| (distance / step - 1.0).abs() < 0.01);
        }
    }

    fn is_within(&self, share: f64) -> bool {
        self.squares[0].sqrt() <= share * self.squares[1].sqrt()
    }

    fn are_ties(&self) -> bool {
        !self.skips_a_level && self.differing as f64 <= (MAX_TIE_SHARE * self.count as f64).max(1.0)
    }

    fn cells(&self) -> [String; 3] {
        let largest =
            if self.differing == 0 { String::new() } else { format!("{:.3e}", self.largest) };
        [self.count.to_string(), self.differing.to_string(), largest]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(change: impl Fn(&mut [f32])) -> Tally {
        let expected: Vec<f32> = (0..1000).map(|index| (index % 4) as f32 * 0.3).collect();
        let mut own = expected.clone();
        change(&mut own);
        let [own, expected] = [own, expected].map(|values| Tensor::new(&[1000], values).unwrap());
        let mut tally = Tally::default();
        tally.add(&own, &expected);
        tally
    }

    #[test]
    fn each_channel_may_have_a_step_of_its_own() {
        let expected: Vec<f32> =
            (0..1000).map(|at| (at % 5) as f32 * [0.3, 0.7][at / 500]).collect();
        for (moved, is_tie) in [(0.7, true), (0.3, false), (1.4, false)] {
            let mut own = expected.clone();
            own[500] = moved;
            let [own, expected] =
                [own, expected.clone()].map(|values| Tensor::new(&[1, 2, 500], values).unwrap());
            let mut tally = Tally::default();
            tally.add(&own, &expected);
            assert_eq!(tally.are_ties(), is_tie, "{moved}");
        }
    }

    #[test]
    fn only_a_few_moves_of_one_level_are_ties() {
        assert_eq!(tally(|own| own[1] += 1e-6).differing, 0);
        assert!(tally(|own| own[0] = 0.3).are_ties());
        assert!(!tally(|own| own[0] = 0.6).are_ties());
        assert!(!tally(|own| own[0] = f32::NAN).are_ties());
        assert!(!tally(|own| own.iter_mut().step_by(4).for_each(|value| *value = 0.3)).are_ties());
    }
}
