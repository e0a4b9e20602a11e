//! BitNet: a Llama with a norm before each block's last projection.

use crate::error::Result;
use crate::language::attention::Design;
use crate::language::builder::{Builder, Rows};
use crate::ops::decoder::{Gate, Pairs};

pub(super) fn with_squared_relu(net: &mut Builder) -> Result<Rows> {
    bitnet(net, Gate::SquaredRelu)
}

pub(super) fn with_silu(net: &mut Builder) -> Result<Rows> {
    bitnet(net, Gate::Silu)
}

fn bitnet(net: &mut Builder, gate: Gate) -> Result<Rows> {
    let design = Design::new(net.rotation(Pairs::Halves)?);
    let embedding = net.embed()?;
    let x = net.layers(embedding.vectors, |net, _, x| {
        let h = net.norm("attn_norm", x)?;
        let h = net.attention(design, h)?;
        let h = net.norm("attn_sub_norm", h)?;
        let h = net.project_back("attn_output", h)?;
        let x = net.residual(x, h)?;

        let h = net.norm("ffn_norm", x)?;
        let h = net.gated_up(gate, h)?;
        let h = net.norm("ffn_sub_norm", h)?;
        let h = net.project_back("ffn_down", h)?;
        net.residual(x, h)
    })?;
    net.head(embedding, x)
}
