//! `demitasse eval`, for a language model: its perplexity on a text.
//!
//! The text is cut into windows, each of which starts from an empty cache. Every token is predicted
//! once, except the very first if the model has no first token to put before it.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use demitasse::{LanguageModel, Logits, Options, RunOptions, Session, Tensor};
use serde_json::{Value, json};

use super::file::{check_flags, read_text};
use crate::arguments::{Eval, first_given};
use crate::display::Align::{Left, Right};
use crate::display::{self, Progress, Table};
use crate::remarks::Remarks;

const WINDOW: usize = 2048;

/// The rows of logits that are held at once. Each may take a megabyte.
const ROWS: usize = 64;

/// A model, and its tally so far.
struct Scorer {
    session: Session,
    /// Those of the text, preceded by `first` if the model has one.
    tokens: Vec<u32>,
    first: Option<u32>,
    /// The sum of -log p, over the predicted tokens.
    loss: f64,
    /// Set only for the model of `--against`, if it is compared token by token.
    difference: Option<Difference>,
}

#[derive(Default)]
struct Difference {
    /// The sum of the Kullback-Leibler divergences, with this model as the reference.
    divergence: f64,
    same_top: usize,
}

pub(crate) fn eval(arguments: &Eval, options: &Options, remarks: &mut Remarks) -> Result<String> {
    let Eval { model, inputs, labels, fetch, against, context, json } = arguments;
    check_flags(
        model,
        inputs,
        first_given([("--labels", labels.is_some()), ("--fetch", fetch.is_some())]),
    )?;
    let [path] = &inputs.files[..] else {
        bail!("--input names {} files, but a language model takes one text", inputs.files.len());
    };
    let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
    let text = read_text(file, &format!("{path:?}"))?;

    let context = context.map(usize::from);
    let options = context.into_iter().fold(options.clone(), Options::context);
    let load = |path: &Path| Scorer::new(&options.load_language_model(path)?, &text);
    let (mut own, mut other) = (load(&model.path)?, against.as_deref().map(load).transpose()?);
    let contexts = std::iter::once(&own).chain(&other).map(|scorer| scorer.model().context());
    let window = contexts.fold(context.unwrap_or(WINDOW), usize::min);
    match &mut other {
        Some(other) if !other.has_same_tokens(&own) => {
            let warning =
                "the models have different tokens, so their perplexities cannot be compared";
            remarks.warnings.push(warning.into());
            measure(&mut own, None, window)?;
            measure(other, None, window)?;
        }
        other => measure(&mut own, other.as_mut(), window)?,
    }

    let mut result = own.to_json(window);
    result["against"] = other.as_ref().map(|other| other.to_json(window)).into();
    Ok(if *json { display::json(&result) } else { to_text(&result) })
}

/// Goes through the text with `own`, and with an `other` that has the same tokens.
fn measure(own: &mut Scorer, mut other: Option<&mut Scorer>, window: usize) -> Result<()> {
    let (total, bar) = (own.predicted(), Progress::new()?);
    let size = own.model().vocabulary_size();
    for start in (0..total).step_by(window) {
        let end = total.min(start + window);
        for from in (start..end).step_by(ROWS) {
            let rows = from..end.min(from + ROWS);
            let logits = own.feed(rows.clone(), from == start)?;
            let others = other.as_mut().map(|other| other.feed(rows.clone(), from == start));
            let others = others.transpose()?;
            for (row, at) in rows.clone().enumerate() {
                let ours = own.score(&logits.as_slice()?[row * size..][..size], at)?;
                if let Some((other, logits)) = other.as_mut().zip(others.as_ref()) {
                    let theirs = other.score(&logits.as_slice()?[row * size..][..size], at)?;
                    other.difference.get_or_insert_default().add(&ours, &theirs);
                }
            }
            let _ = bar.report(rows.end, total);
        }
    }
    Ok(())
}

impl Scorer {
    fn new(model: &LanguageModel, text: &str) -> Result<Self> {
        let tokenizer = model.tokenizer()?;
        let (tokens, first) = (tokenizer.encode_prompt(text)?, tokenizer.first_token());
        ensure!(tokens.len() > 1, "the text is too short: there is no token to predict");
        Ok(Self { session: model.session(), tokens, first, loss: 0.0, difference: None })
    }

    fn model(&self) -> &LanguageModel {
        self.session.model()
    }

    fn predicted(&self) -> usize {
        self.tokens.len() - 1
    }

    fn has_same_tokens(&self, other: &Self) -> bool {
        self.tokens == other.tokens
            && self.model().vocabulary_size() == other.model().vocabulary_size()
    }

    fn feed(&mut self, rows: std::ops::Range<usize>, begins_window: bool) -> Result<Tensor> {
        let mut tokens = self.tokens[rows].to_vec();
        if begins_window {
            self.session.rewind(0)?;
            // The token that this replaces was predicted by the last window.
            tokens[0] = self.first.unwrap_or(tokens[0]);
        }
        Ok(self.session.feed_with(&tokens, Logits::All, RunOptions::new())?)
    }

    /// Adds the loss of the token at `at + 1`, which `logits` predict.
    fn score<'a>(&mut self, logits: &'a [f32], at: usize) -> Result<Distribution<'a>> {
        let (distribution, path) = (Distribution::new(logits), self.model().path());
        let next = self.tokens[at + 1] as usize;
        ensure!(next < logits.len(), "{path:?} has no logit for its token {next}");
        ensure!(distribution.log_sum.is_finite(), "{path:?} gives logits that are not numbers");
        self.loss -= distribution.log_p(next);
        Ok(distribution)
    }

    fn to_json(&self, window: usize) -> Value {
        let count = self.predicted() as f64;
        let mut fields = json!({
            "model": self.model().path().to_string_lossy(),
            "tokens": self.predicted(),
            "context": window,
            "perplexity": (self.loss / count).exp(),
        });
        if let Some(Difference { divergence, same_top }) = self.difference {
            fields["kl_divergence"] = (divergence / count).max(0.0).into();
            fields["same_top_token"] = (same_top as f64 / count).into();
        }
        fields
    }
}

struct Distribution<'a> {
    logits: &'a [f32],
    top: usize,
    /// The logarithm of the sum of the logits' exponentials.
    log_sum: f64,
}

impl<'a> Distribution<'a> {
    fn new(logits: &'a [f32]) -> Self {
        let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - most).exp())).sum();
        let top = logits.iter().position(|&logit| logit == most).unwrap_or_default();
        Self { logits, top, log_sum: f64::from(most) + sum.ln() }
    }

    fn log_p(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_sum
    }
}

impl Difference {
    fn add(&mut self, ours: &Distribution, reference: &Distribution) {
        let term = |token| {
            let log_p = reference.log_p(token);
            f64::from((log_p as f32).exp()) * (log_p - ours.log_p(token))
        };
        self.divergence += (0..ours.logits.len()).map(term).sum::<f64>();
        self.same_top += usize::from(ours.top == reference.top);
    }
}

fn to_text(result: &Value) -> String {
    let mut table = Table::new([
        ("model", Left),
        ("tokens", Right),
        ("perplexity", Right),
        ("KL divergence", Right),
        ("same top token", Right),
    ]);
    for fields in [result, &result["against"]].into_iter().filter(|fields| !fields.is_null()) {
        let number = |key, show: fn(f64) -> String| fields[key].as_f64().map(show);
        table.push([
            fields["model"].as_str().unwrap_or_default().into(),
            fields["tokens"].to_string(),
            // JSON has no infinity.
            number("perplexity", |value| format!("{value:.3}")).unwrap_or("inf".into()),
            number("kl_divergence", |value| format!("{value:.4}")).unwrap_or_default(),
            number("same_top_token", |share| format!("{:.1}%", 100.0 * share)).unwrap_or_default(),
        ]);
    }
    format!("{table}windows: {} tokens\n", result["context"])
}
