//! One file for each command. A command returns the text to print, and adds to the notes for standard error.

mod bench;
mod compress;
mod eval;
mod inspect;
pub(crate) mod language;
mod run;
mod step;
mod verify;

pub(crate) use bench::bench;
pub(crate) use compress::compress;
pub(crate) use eval::eval;
pub(crate) use inspect::inspect;
pub(crate) use run::run;
pub(crate) use verify::verify;
