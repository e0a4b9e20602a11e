//! Images that cannot be read. They are gathered, so that one message names them all.

use std::path::{Path, PathBuf};

use anyhow::{Error, Result, bail, ensure};

use crate::remarks::describe;

#[derive(Default)]
pub(crate) struct Unreadable(Vec<(PathBuf, Error)>);

impl Unreadable {
    pub(crate) fn add(&mut self, path: &Path, error: Error) {
        self.0.push((path.into(), error));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails if there are any, unless they are to be skipped and `can_skip` holds. Then it gives the
    /// warning that names them.
    pub(crate) fn finish(mut self, skip: bool, can_skip: bool) -> Result<Option<String>> {
        if self.is_empty() {
            return Ok(None);
        }
        self.0.sort_by(|a, b| a.0.cmp(&b.0));
        let each = self.0.iter().map(|(path, error)| format!("{path:?}: {}", describe(error)));
        let list = Vec::from_iter(each).join("; ");
        ensure!(can_skip, "{list}");
        let count = self.len();
        if !skip {
            bail!(
                "{count} of the images cannot be read, and --skip-unreadable would leave them out: {list}"
            );
        }
        Ok(Some(format!("left out {count} of the images, which cannot be read: {list}")))
    }
}
