//! The file of `--labels`.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap_lex::OsStrExt;
use demitasse::Tensor;

use crate::budget::Budget;
use crate::files::Rows;
use crate::inputs::find_labels;
use crate::numbers::numbers;

/// Splits `[NAME=]FILE`.
pub(super) fn split_argument(argument: &OsStr) -> (Option<&OsStr>, &Path) {
    match argument.split_once("=") {
        Some((name, path)) if !Path::new(argument).exists() => (Some(name), Path::new(path)),
        _ => (None, Path::new(argument)),
    }
}

/// The position of the labels in an archive that must have them.
pub(super) fn choose(names: &[String], wanted: Option<&OsStr>) -> Result<usize> {
    match wanted {
        Some(wanted) => names.iter().position(|name| wanted == name.as_str()).with_context(|| {
            format!("the archive has no array {wanted:?}; its arrays are {names:?}")
        }),
        None => find_labels(names).or((names.len() == 1).then_some(0)).with_context(|| {
            format!("say which of the arrays {names:?} has the labels, as in --labels NAME=FILE")
        }),
    }
}

/// Labels, in the order of the samples.
pub(super) struct Labels<'a> {
    rows: Rows<'a>,
    pub count: usize,
    done: usize,
}

impl<'a> Labels<'a> {
    pub(super) fn from_array(rows: Rows<'a>) -> Result<Self> {
        let ([count] | [count, _]) = *rows.shape else {
            bail!(
                "the labels have the shape {:?}, but must have a number or a one-hot row for each sample",
                rows.shape
            );
        };
        Ok(Self { rows, count, done: 0 })
    }

    pub(super) fn from_values(values: Vec<f64>) -> Result<Self> {
        Self::from_array(Rows::whole(Tensor::new(&[values.len()], values)?))
    }

    pub(super) fn next(&mut self, budget: Budget) -> Result<usize> {
        let (at, width) = (self.done, self.rows.shape.get(1).copied().unwrap_or(1));
        let row =
            Vec::from_iter(numbers(&self.rows.read(&[width], budget)?).map(|value| value.to_f64()));
        self.done += 1;
        if let [value] = row[..] {
            ensure!(
                value >= 0.0 && value.fract() == 0.0,
                "label {at} is {value}, but must be a whole number from 0"
            );
            return Ok(value as usize);
        }
        let is_one_hot = row.iter().filter(|&&value| value != 0.0).eq([&1.0]);
        let class = row.iter().position(|&value| value == 1.0).filter(|_| is_one_hot);
        class.with_context(|| {
            format!("label {at} is a row of {width} values, so one must be 1 and the others 0")
        })
    }

    pub(super) fn finish(self) -> Result<()> {
        self.rows.finish()
    }
}
