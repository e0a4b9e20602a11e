//! Labelled samples, which are read a few at a time so that they need not fit in memory.
//!
//! They come from a folder for each class, or from files beside a list of labels.

mod class_folders;
mod class_list;
mod class_order;
mod label_list;
mod labelled_files;
mod labels;
mod reader;
mod sheet;
mod sink;

use std::ffi::OsStr;

use anyhow::Result;
use demitasse::Model;

use self::reader::Reader;
use crate::arguments::InputFiles;
use crate::inputs::{check_image_flags, image};
use crate::remarks::{Remarks, note_once};

pub(crate) use class_order::{ClassOrder, Numbering};
pub(crate) use sink::{Sample, Sink};

/// What was done to the images on their way to the model.
pub(crate) struct Reading {
    /// `None` if there were no images.
    pub preprocessing: Option<String>,
    pub skipped: usize,
}

/// Gives every sample to `sink`.
pub(crate) fn stream(
    model: &Model,
    files: &InputFiles,
    labels: Option<&OsStr>,
    sink: &mut dyn Sink,
    remarks: &mut Remarks,
) -> Result<Reading> {
    let mut reader = Reader::new(model, files);
    match class_folders::find(&reader, labels)? {
        Some(classes) => classes.stream(&mut reader, sink)?,
        None => labelled_files::stream(&mut reader, labels, sink)?,
    }
    let Reader { ports, notes, unreadable, image_input, has_sample, .. } = reader;
    let skipped = unreadable.len();
    let warning = unreadable.finish(files.normalization.skip_unreadable, has_sample)?;
    check_image_flags(files, image_input.is_some())?;
    // A second model meets the same things again.
    notes.into_iter().for_each(|note| note_once(&mut remarks.notes, note));
    warning.into_iter().for_each(|warning| note_once(&mut remarks.warnings, warning));
    let preprocessing = image_input.map(|input| image::describe(ports.all[input], files));
    Ok(Reading { preprocessing, skipped })
}
