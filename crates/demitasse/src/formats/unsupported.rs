//! Refusing a model for its operators.

use std::collections::BTreeSet;

use crate::error::{Result, ensure};

/// Names all the unsupported operators at once, so that the user need not find them one by one.
pub(super) fn refuse_unsupported(operators: impl Iterator<Item = String>) -> Result<()> {
    let operators = Vec::from_iter(BTreeSet::from_iter(operators)).join(", ");
    ensure!(
        operators.is_empty(),
        Unsupported,
        "the model uses operators that are not supported: {operators}"
    );
    Ok(())
}
