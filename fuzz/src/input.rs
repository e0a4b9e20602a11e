//! Reading an input file, as the command does.

use anyhow::Result;

use crate::budget::Budget;
use crate::files::{self, Contents};
use crate::{MAX_MEMORY, scratch_file};

/// Decodes every array in the file, or its image.
pub fn read_input(file: &[u8]) -> Result<()> {
    let (path, budget) = (scratch_file("input"), Budget::new(MAX_MEMORY));
    std::fs::write(&path, file).unwrap();
    match files::read(&path, budget)? {
        Contents::Array(_) => {}
        Contents::Archive(mut archive) => {
            (0..archive.names().len()).for_each(|index| drop(archive.read(index, budget)));
        }
        Contents::Image(image) => drop(image.planes(image.channels(), 3, 5, Some(1.0), budget)?),
    }
    Ok(())
}
