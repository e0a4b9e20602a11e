//! One file for each architecture. It takes a builder, and gives the logits.

mod bitnet;
mod gemma3;
mod llama;
mod qwen35;

use super::builder::{Builder, Rows};
use crate::error::{Result, bail};

type Build = fn(&mut Builder) -> Result<Rows>;

/// By their names in `general.architecture`.
const ARCHITECTURES: [(&str, Build); 8] = [
    ("llama", llama::llama),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
    ("gemma3", gemma3::gemma3),
    ("qwen35", qwen35::qwen35),
    ("bitnet-b1.58", bitnet::with_squared_relu),
    ("bitnet-25", bitnet::with_squared_relu),
    ("bitnet", bitnet::with_silu),
];

pub(super) fn find(name: &str) -> Result<Build> {
    match ARCHITECTURES.iter().find(|known| known.0 == name) {
        Some(&(_, build)) => Ok(build),
        None => {
            let names = ARCHITECTURES.map(|known| known.0).join(", ");
            bail!(Unsupported, "the architecture {name:?} is not supported; these are: {names}")
        }
    }
}
