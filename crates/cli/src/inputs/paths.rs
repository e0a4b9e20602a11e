//! From `--input` arguments to the files that they stand for.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap_lex::OsStrExt;

use super::Ports;
use crate::arguments::InputFiles;
use crate::files::Strays;

/// A file of data, with the input that its argument names.
pub(crate) type Listed = (Option<usize>, Box<Path>);

/// Each file of data. A folder's are in order of name.
pub(crate) fn list(
    ports: &Ports,
    arguments: &InputFiles,
    notes: &mut Vec<String>,
) -> Result<Vec<Listed>> {
    let (mut files, mut strays) = (Vec::new(), Strays::default());
    for (argument, &is_globbed) in arguments.files.iter().zip(&arguments.globbed.0) {
        let (input, path) = split_argument(ports, argument)?;
        let may_be_from_glob = is_globbed && input.is_none();
        if path.is_dir() {
            let before = files.len();
            strays.walk(path, |file| {
                files.push((input, Box::<Path>::from(file.as_path())));
                Ok(())
            })?;
            ensure!(files.len() > before, "the folder {path:?} holds no image and no array");
            files[before..].sort_unstable();
        } else if !(may_be_from_glob && strays.skips(path)?) {
            files.push((input, path.into()));
        }
    }
    if let Some(note) = strays.note() {
        ensure!(!files.is_empty(), "no file of --input is an image or an array: {note}");
        notes.push(note);
    }
    Ok(files)
}

/// Splits `[NAME=]FILE`. Either part may hold a `=`, so the model's names and the files that exist decide.
pub(crate) fn split_argument<'a>(
    ports: &Ports,
    argument: &'a OsStr,
) -> Result<(Option<usize>, &'a Path)> {
    let named = ports.all.iter().enumerate().filter_map(|(input, port)| {
        let path = argument.strip_prefix(port.name())?.strip_prefix("=")?;
        Some((Some(input), Path::new(path)))
    });
    let readings: Vec<_> = named.chain([(None, Path::new(argument))]).collect();
    if let Some(&reading) = readings.iter().find(|(_, path)| path.exists()) {
        return Ok(reading);
    }
    if let Some((name, path)) = argument.split_once("=")
        && Path::new(path).exists()
    {
        bail!("the model has no input {name:?} (it takes {ports})");
    }
    Ok(readings[0])
}
