//! Turning weights that a file computes into constants, which can then be coded.

use super::samples;
use crate::error::Result;
use crate::formats::rewrite::Document;

/// Folds the weights that come from a `Sign`, and with `decoded` those of convolutions that come from codes.
/// Also gives the names of the inputs that this removes.
pub(super) fn fold(document: Document, decoded: bool) -> Result<(Document, Vec<String>)> {
    let (mut memory, mut values) = (document.memory(), Vec::new());
    for computed in document.computed_weights(decoded) {
        let outputs =
            samples::load(computed.model.clone(), memory).and_then(|model| model.run(&[]));
        // What cannot be run here stays as it is, like any other unknown operator.
        if let Some((_, tensor)) = outputs.ok().and_then(|mut outputs| outputs.pop()) {
            memory.take(3 * tensor.as_bytes().len(), "the weights that the model computes")?;
            values.push((computed, tensor));
        }
    }
    if values.is_empty() { Ok((document, Vec::new())) } else { document.with_constants(&values) }
}
