//! A run's outputs, as a person wants to see them.

use std::collections::BTreeMap;

use demitasse::{DType, Tensor};

use super::Align::{Left, Right};
use super::{Table, printable};
use crate::inputs::Inputs;
use crate::numbers::{Number, numbers};

/// How many classes are listed for a single sample, and for each sample of a batch.
const TOP_CLASSES: usize = 5;
const TOP_CLASSES_IN_BATCH: usize = 3;
/// How many rows or values stand for a longer list.
const SHOWN: usize = 10;

/// Describes each output. Only a model's own outputs `may_be_classes`, and not fetched values.
pub(crate) fn results(
    outputs: &[(String, Tensor)],
    inputs: &Inputs,
    may_be_classes: bool,
) -> String {
    let describe = |(name, output): &(String, Tensor)| {
        let body = match may_be_classes.then(|| rankings(output, inputs)).flatten().as_deref() {
            Some([ranking]) => single(ranking),
            Some(rankings) => batch(rankings, inputs),
            None => summary(output),
        };
        format!("{}: {} {:?}\n{body}", printable(name), output.dtype(), output.shape())
    };
    outputs.iter().map(describe).collect::<Vec<_>>().join("\n")
}

/// A sample's best classes, from the first, with their scores if the model gives them.
type Ranking = Vec<(usize, Option<Number>)>;

/// Reads an output as a classifier's: a row of scores, or one integer, for each sample.
fn rankings(output: &Tensor, inputs: &Inputs) -> Option<Vec<Ranking>> {
    let inputs = inputs.views();
    // An output that is shaped like an input is more likely a transform of it.
    if output.is_empty() || inputs.iter().any(|(_, input)| input.shape() == output.shape()) {
        return None;
    }
    let samples = *inputs.first()?.1.shape().first()?;
    let sample_shape = match output.shape() {
        [first, rest @ ..] if *first == samples => rest,
        shape @ [_] if samples == 1 => shape,
        _ => return None,
    };
    match *sample_shape.iter().filter(|&&size| size != 1).collect::<Vec<_>>() {
        [&classes] if output.dtype().is_float() => {
            let mut scores = numbers(output).map(Number::to_f64);
            (0..samples).map(|_| rank(scores.by_ref().take(classes))).collect()
        }
        [] if matches!(output.dtype(), DType::I32 | DType::I64) => {
            let class = |number| match number {
                Number::Integer(class) => Some(vec![(usize::try_from(class).ok()?, None)]),
                _ => None,
            };
            numbers(output).map(class).collect()
        }
        _ => None,
    }
}

/// The earlier class wins a tie, as with `argmax`. Scores that hold a NaN have no order.
fn rank(scores: impl Iterator<Item = f64>) -> Option<Ranking> {
    let mut best: Vec<(usize, f64)> = Vec::new();
    for (class, score) in scores.enumerate() {
        if score.is_nan() {
            return None;
        }
        best.insert(best.partition_point(|&(_, other)| other >= score), (class, score));
        best.truncate(TOP_CLASSES);
    }
    Some(best.into_iter().map(|(class, score)| (class, Some(Number::Float(score)))).collect())
}

fn single(ranking: &Ranking) -> String {
    let mut table = Table::new([("class", Right), ("score", Right)]);
    for &(class, score) in ranking {
        table.push([class.to_string(), score_text(score)]);
    }
    table.to_string()
}

fn batch(rankings: &[Ranking], inputs: &Inputs) -> String {
    // Someone who names each sample's file wants each sample's answer.
    let is_long = rankings.len() > (2 * SHOWN).max(inputs.files.len());
    let shown = if is_long { SHOWN } else { rankings.len() };
    let columns = [("sample", Left), ("class", Right), ("score", Right), ("runners-up", Left)];
    let mut table = Table::new(columns);
    for (ranking, label) in rankings[..shown].iter().zip(labels(inputs, rankings.len())) {
        let (class, score) = ranking[0];
        let others = ranking.iter().take(TOP_CLASSES_IN_BATCH).skip(1);
        let others = others.map(|&(class, score)| format!("{class} ({})", score_text(score)));
        table.push([label, class.to_string(), score_text(score), join(others)]);
    }
    if !is_long {
        return table.to_string();
    }

    let mut counts = BTreeMap::<usize, usize>::new();
    rankings.iter().for_each(|ranking| *counts.entry(ranking[0].0).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    format!(
        "{table}  ... and {} more; save them all with --output\n  most frequent classes: {}\n",
        rankings.len() - shown,
        abridge(counts.iter().map(|(class, count)| format!("{class} ({count}x)")))
    )
}

/// Each sample's file if several make up the batch, and otherwise its position.
fn labels<'a>(inputs: &'a Inputs, samples: usize) -> Box<dyn Iterator<Item = String> + 'a> {
    let files = &inputs.files;
    if files.len() < 2 || files.iter().map(|(_, samples)| samples).sum::<usize>() != samples {
        return Box::new((0..samples).map(|index| index.to_string()));
    }
    Box::new(inputs.row_files())
}

fn score_text(score: Option<Number>) -> String {
    score.map(|score| score.to_string()).unwrap_or_default()
}

fn summary(output: &Tensor) -> String {
    if output.is_empty() {
        return "  no values\n".into();
    }
    let values = format!("  values: {}\n", abridge(numbers(output).map(|value| value.to_string())));
    if output.len() == 1 {
        return values;
    }
    let ordered = || numbers(output).filter(|value| !value.to_f64().is_nan());
    let compare = |a: &Number, b: &Number| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal);
    let count = ordered().count();
    let mut facts = Vec::new();
    if let (Some(min), Some(max)) = (ordered().min_by(compare), ordered().max_by(compare)) {
        let mean = Number::Float(ordered().map(Number::to_f64).sum::<f64>() / count as f64);
        facts.push(format!("min {min}, mean {mean}, max {max}"));
    }
    if count < output.len() {
        facts.push(format!("{} NaN", output.len() - count));
    }
    format!("  {}\n{values}", facts.join(", "))
}

fn abridge(mut items: impl Iterator<Item = String>) -> String {
    let shown = join(items.by_ref().take(SHOWN));
    if items.next().is_some() { shown + ", ..." } else { shown }
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
