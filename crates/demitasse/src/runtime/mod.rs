//! Loading and running models.

mod batch;
mod buffers;
mod model;
mod options;
mod plan;
mod report;

pub use model::Model;
pub use options::{Options, RunOptions};
pub use report::{Port, Step};
