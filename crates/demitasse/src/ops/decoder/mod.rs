//! The operators of a transformer that generates one token after another.

mod cached_attention;
mod head;
mod rotary;
mod sizes;

pub(crate) use self::cached_attention::CachedAttention;
pub(crate) use self::rotary::{Pairs, Rotary};
pub(crate) use self::sizes::Heads;
