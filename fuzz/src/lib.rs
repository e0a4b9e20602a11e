//! What the fuzz targets share. Any panic, abort, hang or huge allocation is a fault; an error is not.

mod input;
mod model;
mod mutate;
mod wire;

// The command's readers are private, and a whole command for each input would be ten times slower.
#[allow(dead_code, unused_imports)]
#[path = "../../crates/cli/src"]
mod command {
    pub(crate) mod budget;
    pub(crate) mod files;
    pub(crate) mod numbers;
}

use command::{budget, files, numbers};
pub use input::read_input;
pub use model::load_and_run;
pub use mutate::{cross_models, mutate_model};

/// Small, so that runs are quick, and an allocation that escapes the limit stands out.
pub const MAX_MEMORY: usize = 4 << 20;

/// The path of a file in a folder of this process's own.
pub fn scratch_file(name: &str) -> std::path::PathBuf {
    static FOLDER: std::sync::LazyLock<tempfile::TempDir> =
        std::sync::LazyLock::new(|| tempfile::tempdir().unwrap());
    FOLDER.path().join(name)
}
