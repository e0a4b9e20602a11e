//! Loading and running models.

mod batch;
mod bodies;
mod buffers;
mod cache;
mod checkpoints;
mod compare;
mod defaults;
mod execute;
mod idle;
mod journal;
mod model;
mod net;
mod options;
mod pairing;
mod parts;
mod plan;
mod program;
mod report;
mod resources;
mod run_options;
mod state;
mod steps;
mod workspace;

pub(crate) use self::program::Program;
pub(crate) use self::resources::Runtime;
pub(crate) use self::state::State;
pub use model::Model;
pub use options::Options;
pub use report::{Port, Step};
pub use run_options::RunOptions;
pub use workspace::Workspace;
