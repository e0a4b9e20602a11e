//! Readers of model files and of tensor files.

use std::path::Path;

use crate::error::{Result, bail};
use crate::graph::Graph;

/// Reads a model. `folder` is where its external data may be, if it came from a file.
pub(crate) fn read_model(_bytes: Vec<u8>, _folder: Option<&Path>) -> Result<Graph> {
    bail!(Format, "the file is not a model in a known format")
}
