//! Finding a model's external data. A model must not read the user's other files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use super::proto::{GraphProto, TensorProto};
use crate::error::{Error, Result, ensure};

/// Marks the folder in which the repositories of a Hugging Face cache share their large files.
const SHARED_BLOBS_MARKER: &str = ".huggingface-shared-blobs";

/// The real path of a regular file that belongs to the model at the path `model`.
pub(super) fn locate(model: &Path, location: &str) -> Result<PathBuf> {
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    ensure!(
        Path::new(location).components().all(descends),
        Format,
        "the external data is at {location:?}, but must be inside the model's folder"
    );
    let real = |path: &Path| path.canonicalize().map_err(|cause| Error::io("read", path, cause));
    let named = beside(model, location);
    let (path, folder) = (real(&named)?, real(&beside(model, "."))?);
    let are_blobs = |repository| is_blob(model, repository) && is_blob(&named, repository);
    ensure!(
        path.starts_with(&folder)
            || is_linked_with(model, &path, location)
            || cached_repositories(&folder).any(are_blobs),
        Format,
        "the external data is at {location:?}, a link that leads out of the model's folder"
    );
    // Opening a named pipe would wait forever.
    ensure!(path.is_file(), Format, "the external data is at {location:?}, which is not a file");
    Ok(path)
}

/// The folder that the model's file really is in.
fn real_folder(model: &Path) -> Option<PathBuf> {
    Some(model.canonicalize().ok()?.parent()?.to_owned())
}

/// Whether the `real` path of some data is in the folder that the model's own link leads to, or at its
/// `location` below that. The model could name such a file if it were loaded from there.
fn is_linked_with(model: &Path, real: &Path, location: &str) -> bool {
    real_folder(model)
        .is_some_and(|folder| real.parent() == Some(&folder) || real == folder.join(location))
}

/// Refuses a file such as `.env` or `.git/config`, unless it is named after a model that is hidden too.
pub(super) fn refuse_hidden(model: &Path, location: &str) -> Result<()> {
    let real = locate(model, location)?;
    let folder = beside(model, ".").canonicalize().unwrap_or_default();
    // Only a cache's blob lies outside both folders.
    let below = [Some(folder), real_folder(model)]
        .into_iter()
        .flatten()
        .find_map(|own| real.strip_prefix(own).ok());
    let below = below.unwrap_or(location.as_ref());
    let stem = model.file_stem().unwrap_or_default();
    let is_hidden = |part: Component| {
        matches!(part, Component::Normal(name)
            if name.as_encoded_bytes().starts_with(b".") && Path::new(name).file_prefix() != Some(stem))
    };
    ensure!(
        !below.components().any(is_hidden),
        Format,
        "the external data is in the hidden file {below:?}, which is not copied: \
         if it is the model's own, save the model again with another name for its data"
    );
    Ok(())
}

/// Refuses a file that seems to be one of the user's, and not the model's data. The model's tensors
/// reach up to `end` in it.
///
/// Whoever made the model chose the location, but is unlikely to know the size of a stranger's file.
/// Keys and tokens do have known sizes, but are text.
pub(super) fn refuse_foreign(model: &Path, location: &str, end: u64) -> Result<()> {
    const SNIFFED_BYTES: u64 = 4096;
    /// Fewer bytes of numbers can look like text by chance.
    const MIN_TEXT_BYTES: usize = 8;

    let usual = format!("{}.data", model.file_name().unwrap_or_default().display());
    let is_named_as_data =
        [".onnx.data", ".onnx_data"].iter().any(|suffix| location.ends_with(suffix))
            || location == usual
            || Path::new(location).file_name() == model.with_extension("data").file_name();
    if is_named_as_data {
        return Ok(());
    }
    let path = locate(model, location)?;
    let unreadable = |cause| Error::io("read", &path, cause);
    let (file, mut start) = (File::open(&path).map_err(unreadable)?, Vec::new());
    let size = file.metadata().map_err(unreadable)?.len();
    file.take(SNIFFED_BYTES).read_to_end(&mut start).map_err(unreadable)?;
    let remedy = format!(
        "it may be another file of yours, and is not copied: if it is the model's own, save the \
         model again with its data inside, or in {usual:?}"
    );
    ensure!(
        start.len() < MIN_TEXT_BYTES || !is_text(&start),
        Format,
        "the external data is in {location:?}, which is text, so {remedy}"
    );
    ensure!(
        end == size,
        Format,
        "the external data in {location:?} ends at byte {end} of {size}, so {remedy}"
    );
    Ok(())
}

/// Whether these bytes are UTF-8 without control characters. The last character may be cut off.
fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
        && str::from_utf8(bytes).err().is_none_or(|error| error.error_len().is_none())
}

/// Where a tensor's data ends in its file. `len` serves if the tensor states no length.
pub(super) fn end(tensor: &TensorProto, len: u64) -> u64 {
    let number = |key| entry(tensor, key)?.parse::<u64>().ok();
    number("offset").unwrap_or(0).saturating_add(number("length").unwrap_or(len))
}

/// The path that `location` stands for, with its links still in it.
pub(super) fn beside(file: &Path, location: impl AsRef<Path>) -> PathBuf {
    file.parent().unwrap_or(file).join(location)
}

/// Every location that a tensor of the graph names.
pub(super) fn locations(graph: &GraphProto) -> BTreeSet<&str> {
    let attributes = || graph.node.iter().flat_map(|node| &node.attribute);
    let dense = graph.initializer.iter().chain(attributes().filter_map(|found| found.t.as_deref()));
    let sparse = (graph.sparse_initializer.iter())
        .chain(attributes().filter_map(|found| found.sparse_tensor.as_deref()))
        .flat_map(|sparse| [&sparse.values, &sparse.indices]);
    dense.chain(sparse).filter(|tensor| tensor.is_external).filter_map(location).collect()
}

pub(super) fn location(tensor: &TensorProto) -> Option<&str> {
    entry(tensor, "location")
}

fn entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    Some(&tensor.external_data.iter().find(|entry| entry.key == key)?.value)
}

/// Each `REPOSITORY` for which `folder` is `REPOSITORY/snapshots/REVISION`, or lies within that.
fn cached_repositories(folder: &Path) -> impl Iterator<Item = &Path> {
    folder.ancestors().skip(1).filter(|above| above.ends_with("snapshots")).filter_map(Path::parent)
}

/// Whether `link` points to an entry of the repository's `blobs`, which is a file there or in the
/// cache's shared folder. Those folders are compared as they are named, so neither can be a link.
fn is_blob(link: &Path, repository: &Path) -> bool {
    let blobs = repository.join("blobs");
    let (Ok(target), Ok(real)) = (link.read_link(), link.canonicalize()) else { return false };
    let is_listed = beside(&beside(link, target), ".").canonicalize().is_ok_and(|at| at == blobs);
    let shared = beside(repository, "blobs");
    let is_shared = || real.starts_with(&shared) && shared.join(SHARED_BLOBS_MARKER).is_file();
    is_listed && (real.starts_with(&blobs) || is_shared())
}
