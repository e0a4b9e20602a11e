//! Llama, and the two Qwens that differ from it only in their attention.

use crate::error::Result;
use crate::language::attention::Design;
use crate::language::builder::{Builder, Rows};
use crate::ops::decoder::{Gate, Pairs};

/// Its files have the rows of Q and K reordered, so that neighbours turn together.
pub(super) fn llama(net: &mut Builder) -> Result<Rows> {
    let design = Design::new(net.rotation(Pairs::Neighbours)?);
    transformer(net, design)
}

/// Q, K and V have biases, as any projection may.
pub(super) fn qwen2(net: &mut Builder) -> Result<Rows> {
    let design = Design::new(net.rotation(Pairs::Halves)?);
    transformer(net, design)
}

pub(super) fn qwen3(net: &mut Builder) -> Result<Rows> {
    let design = Design { has_head_norms: true, ..Design::new(net.rotation(Pairs::Halves)?) };
    transformer(net, design)
}

fn transformer(net: &mut Builder, design: Design) -> Result<Rows> {
    let embedding = net.embed()?;
    let x = net.layers(embedding.vectors, |net, _, x| {
        let h = net.norm("attn_norm", x)?;
        let h = net.attention(design, h)?;
        let h = net.project_back("attn_output", h)?;
        let x = net.residual(x, h)?;

        let h = net.norm("ffn_norm", x)?;
        let h = net.gated_up(Gate::Silu, h)?;
        let h = net.project_back("ffn_down", h)?;
        net.residual(x, h)
    })?;
    net.head(embedding, x)
}
