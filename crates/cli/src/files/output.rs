//! The file that `--output` names. It appears whole or not at all.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use demitasse::{Destination, Tensor};

use super::{image, npy, npz, safetensors};

#[derive(Clone)]
pub(crate) struct OutputFile {
    path: PathBuf,
    format: Format,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Npy,
    Npz,
    Safetensors,
    Png,
}

impl OutputFile {
    pub(crate) fn new(path: PathBuf) -> Result<Self, &'static str> {
        let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npy") => Format::Npy,
            Some("npz") => Format::Npz,
            Some("safetensors") => Format::Safetensors,
            Some("png") => Format::Png,
            _ => return Err("the name must end in .npy, .npz, .safetensors or .png"),
        };
        Ok(Self { path, format })
    }

    /// Whether [`write`](Self::write) takes pixels, as bytes of the shape `[height, width, channels]`.
    pub(crate) fn is_picture(&self) -> bool {
        self.format == Format::Png
    }

    /// Whether the format has a place for the names of the rows' files.
    pub(crate) fn holds_names(&self) -> bool {
        matches!(self.format, Format::Npz | Format::Safetensors)
    }

    /// Finds what can be found wrong before a run with these outputs.
    pub(crate) fn check(&self, names: &[&str]) -> Result<Destination<'_>> {
        self.check_count(names).with_context(|| self.failure())?;
        Ok(Destination::new(&self.path)?)
    }

    pub(crate) fn write(
        &self,
        outputs: &[(String, Tensor)],
        files: &[String],
        notes: &mut Vec<String>,
    ) -> Result<()> {
        if self.format == Format::Npz {
            let keys = outputs.iter().map(|(name, _)| (name, npz::key(name)));
            let changed = keys.filter(|(name, key)| *name != key);
            notes.extend(changed.map(|(name, key)| format!("output {name:?} is saved as {key:?}")));
        }
        self.replace(outputs, files).with_context(|| self.failure())
    }

    fn check_count(&self, names: &[&str]) -> Result<()> {
        let ending = if self.is_picture() { ".png" } else { ".npy" };
        ensure!(
            !matches!(self.format, Format::Npy | Format::Png) || names.len() == 1,
            "a {ending} file holds one array, but the outputs are {names:?}; \
             save as .npz, or choose one with --fetch"
        );
        Ok(())
    }

    fn replace(&self, outputs: &[(String, Tensor)], files: &[String]) -> Result<()> {
        Destination::new(&self.path)?.write(|mut writer| match self.format {
            Format::Npy => outputs.iter().try_for_each(|(_, array)| npy::write(&mut writer, array)),
            Format::Png => {
                outputs.iter().try_for_each(|(_, pixels)| image::write_png(&mut writer, pixels))
            }
            Format::Npz => npz::write(&mut writer, outputs, files),
            Format::Safetensors => safetensors::write(&mut writer, outputs, files),
        })
    }

    fn failure(&self) -> String {
        format!("cannot write {:?}", self.path)
    }
}
