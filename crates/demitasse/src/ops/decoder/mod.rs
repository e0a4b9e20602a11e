//! The operators around attention in a transformer that generates one token after another.

mod extend_cache;
mod position;
mod rotary;
mod sizes;

pub(crate) use self::extend_cache::ExtendCache;
pub(crate) use self::position::Position;
pub(crate) use self::rotary::{Pairs, Rotary};
