//! Compressing so that the result can be judged on samples that it has not seen.

use bytes::Bytes;

use super::CompressedLayer;
use super::assessment::Evaluation;
use super::job::{Job, Outcome, Request};
use crate::error::Result;

/// Fewer batches than this leave too few to judge by, once some are held out.
const MIN_BATCHES: usize = 8;

/// A result, and how to judge it.
pub(super) struct Judged {
    pub contents: Bytes,
    pub layers: Vec<CompressedLayer>,
    pub warnings: Vec<String>,
    pub evaluation: Evaluation,
}

impl From<Outcome> for Judged {
    fn from(Outcome { contents, layers, warnings, batches, held_out, .. }: Outcome) -> Self {
        let contents = Bytes::from(contents);
        Self {
            evaluation: Evaluation { model: contents.clone(), batches, held_out },
            contents,
            layers,
            warnings,
        }
    }
}

/// Runs the job. If that held out no samples, the model to judge may come from a second job that does.
pub(super) fn compress(request: Request, is_assessed: bool) -> Result<Judged> {
    let outcome = Job::new(request)?.run()?;
    let (is_overfitted, has_levels, widths) =
        (outcome.is_overfitted, outcome.has_levels, outcome.widths.clone());
    let mut result = Judged::from(outcome);
    let Evaluation { batches, held_out, .. } = &mut result.evaluation;
    if held_out.is_empty() && (is_overfitted || is_assessed && batches.len() >= MIN_BATCHES) {
        batches.clear();
        result.evaluation = Judged::from(Job::new(request)?.holding_out(widths).run()?).evaluation;
    }
    if !is_overfitted || has_levels {
        return Ok(result);
    }
    // Codes that were fitted to few rows can be worse on others than codes that were fitted to none.
    let mut plain = Judged::from(Job::new(Request { samples: None, ..request })?.run()?);
    plain.evaluation.held_out = result.evaluation.held_out.clone();
    let cosine = |model: &Bytes| {
        let evaluation = Evaluation {
            model: model.clone(),
            batches: Vec::new(),
            held_out: plain.evaluation.held_out.clone(),
        };
        evaluation.cosine(request.document, request.progress)
    };
    // A tie goes to the result, which has seen more samples than its stand-in.
    match cosine(&result.evaluation.model)?.zip(cosine(&plain.contents)?) {
        Some((fitted, unfitted)) if 1.0 - fitted > 1.25 * (1.0 - unfitted) => {
            plain.warnings.push(
                "the samples are so few that calibration made the result worse, so it is left out"
                    .into(),
            );
            Ok(plain)
        }
        _ => Ok(result),
    }
}
