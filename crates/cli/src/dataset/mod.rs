//! Labelled samples, which are read a few at a time so that they need not fit in memory.
//!
//! They come from a folder for each class, or from files beside a list of labels.

mod class_folders;
mod labelled_files;
mod labels;
mod reader;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use demitasse::{Model, Tensor};

use self::reader::Reader;
use crate::arguments::InputFiles;
use crate::inputs::{check_image_flags, note_once};
use crate::remarks::Remarks;

/// One sample, fitted to the model.
pub(crate) struct Sample<'a> {
    /// Each tensor with the position of its input among the model's ports.
    pub inputs: Vec<(usize, Tensor)>,
    pub label: usize,
    pub file: &'a Path,
}

/// Takes the samples.
pub(crate) trait Sink {
    fn take(&mut self, sample: Sample) -> Result<()>;

    fn progress(&self, done: usize, total: usize);
}

/// Gives every sample to `sink`. Returns the number of classes if their folders' names alone gave
/// their order, which is right only if no class is missing.
pub(crate) fn stream(
    model: &Model,
    files: &InputFiles,
    labels: Option<&OsStr>,
    sink: &mut dyn Sink,
    remarks: &mut Remarks,
) -> Result<Option<usize>> {
    let mut reader = Reader::new(model, files);
    let sorted_classes = match class_folders::find(&reader, labels)? {
        Some(classes) => classes.stream(&mut reader, sink)?,
        None => labelled_files::stream(&mut reader, labels, sink).map(|()| None)?,
    };
    check_image_flags(files, reader.has_image)?;
    // A second model meets the same things again.
    reader.notes.into_iter().for_each(|note| note_once(&mut remarks.notes, note));
    reader.warnings.into_iter().for_each(|warning| note_once(&mut remarks.warnings, warning));
    Ok(sorted_classes)
}
