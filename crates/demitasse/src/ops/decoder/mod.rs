//! The operators around attention in a transformer that generates one token after another.

mod angles;
mod causal_conv;
mod columns;
mod delta_rule;
mod extend_cache;
mod glu;
mod history;
mod rotary;
mod sizes;
mod take_heads;
mod window_cache;

pub(crate) use self::angles::RotaryAngles;
pub(crate) use self::causal_conv::CausalConv;
pub(crate) use self::columns::Columns;
pub(crate) use self::delta_rule::DeltaRule;
pub(crate) use self::extend_cache::ExtendCache;
pub(crate) use self::glu::{Gate, Glu};
pub(crate) use self::rotary::{Pairs, Rotary};
pub(crate) use self::take_heads::{HeadNorm, TakeHeads};
pub(crate) use self::window_cache::TrimCache;
