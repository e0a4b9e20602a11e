//! Gemma 3: norms on both sides of each block, and a window in five layers of six.

use crate::error::Result;
use crate::language::attention::Design;
use crate::language::builder::{Builder, Rows};
use crate::ops::decoder::{Gate, Pairs};
use crate::ops::elementwise::{Scale, ScaledTanh};

/// The one model whose scores are not scaled by a head's width. No setting in the file says so.
const LAYERS_OF_27B: usize = 62;

pub(super) fn gemma3(net: &mut Builder) -> Result<Rows> {
    let (settings, sizes) = (net.settings, net.sizes);
    let scale = (sizes.query_heads as f32 / sizes.width as f32).sqrt();
    let global = Design {
        has_head_norms: true,
        scale: (sizes.layers == LAYERS_OF_27B).then_some(scale),
        ..Design::new(net.rotation(Pairs::Halves)?)
    };
    let window = settings.get("attention.sliding_window")?.filter(|&window| window > 0);
    let local = Design {
        window,
        rotation: net.plain_rotation(Pairs::Halves, "rope.freq_base_swa")?,
        ..global
    };
    let pattern = "attention.sliding_window_pattern";
    let is_local = settings.pattern(sizes.layers, pattern, (pattern, 6))?;

    let embedding = net.embed()?;
    let x = net.apply(Scale { factor: (sizes.width as f32).sqrt() }, embedding.vectors)?;
    let x = net.layers(x, |net, layer, x| {
        let h = net.norm("attn_norm", x)?;
        let h =
            net.attention(if is_local[layer] && window.is_some() { local } else { global }, h)?;
        let h = net.project_back("attn_output", h)?;
        let h = net.norm("post_attention_norm", h)?;
        let x = net.residual(x, h)?;

        let h = net.norm("ffn_norm", x)?;
        let h = net.gated_up(Gate::Gelu, h)?;
        let h = net.project_back("ffn_down", h)?;
        let h = net.norm("post_ffw_norm", h)?;
        net.residual(x, h)
    })?;
    let logits = net.head(embedding, x)?;
    match settings.factor("final_logit_softcapping")? {
        Some(cap) => net.apply(ScaledTanh { alpha: cap, beta: cap.recip() }, logits),
        None => Ok(logits),
    }
}
