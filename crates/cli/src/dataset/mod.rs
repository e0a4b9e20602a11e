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

/// The list whose order numbers the classes, and its length.
#[derive(Clone, Copy)]
pub(crate) enum ClassOrder {
    Folders(usize),
    Lines(usize),
}

impl ClassOrder {
    /// A list of another length than the model's `classes` has probably shifted their numbers.
    pub(crate) fn warning(self, classes: usize) -> Option<String> {
        match self {
            Self::Folders(count) if count != classes => Some(format!(
                "the model has {classes} classes, but the {count} folders are taken as the first \
                 ones; --labels can list every class"
            )),
            Self::Lines(count) if count != classes => Some(format!(
                "the model has {classes} classes, but --labels has {count} lines; the first line is \
                 taken as class 0, even if it is a header"
            )),
            _ => None,
        }
    }
}

/// Gives every sample to `sink`. Returns the list that numbered the classes, if one did.
pub(crate) fn stream(
    model: &Model,
    files: &InputFiles,
    labels: Option<&OsStr>,
    sink: &mut dyn Sink,
    remarks: &mut Remarks,
) -> Result<Option<ClassOrder>> {
    let mut reader = Reader::new(model, files);
    let order = match class_folders::find(&reader, labels)? {
        Some(classes) => classes.stream(&mut reader, sink)?,
        None => labelled_files::stream(&mut reader, labels, sink).map(|()| None)?,
    };
    check_image_flags(files, reader.has_image)?;
    // A second model meets the same things again.
    reader.notes.into_iter().for_each(|note| note_once(&mut remarks.notes, note));
    reader.warnings.into_iter().for_each(|warning| note_once(&mut remarks.warnings, warning));
    Ok(order)
}
