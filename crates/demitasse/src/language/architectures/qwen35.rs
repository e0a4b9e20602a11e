//! Qwen 3.5: three layers in four are Gated DeltaNet, and the fourth is gated attention.

use crate::error::{Result, ensure};
use crate::language::attention::Design;
use crate::language::builder::{Builder, Rows};
use crate::ops::decoder::{CausalConv, DeltaRule, Gate, Pairs};
use crate::ops::state::StateId;

pub(super) fn qwen35(net: &mut Builder) -> Result<Rows> {
    // Its rotation has sections for time, height and width, which all have one position in text.
    let design = Design {
        has_head_norms: true,
        is_gated: true,
        ..Design::new(net.rotation(Pairs::Halves)?)
    };
    let (list, period) = ("attention.recurrent_layers", ("full_attention_interval", 4));
    let is_recurrent = net.settings.pattern(net.sizes.layers, list, period)?;

    let embedding = net.embed()?;
    let x = net.layers(embedding.vectors, |net, layer, x| {
        let h = net.norm("attn_norm", x)?;
        let (h, output) = match is_recurrent[layer] {
            true => (gated_delta_net(net, h)?, "ssm_out"),
            false => (net.attention(design, h)?, "attn_output"),
        };
        let h = net.project_back(output, h)?;
        let x = net.residual(x, h)?;

        let h = net.norm("post_attention_norm", x)?;
        let h = net.gated_up(Gate::Silu, h)?;
        let h = net.project_back("ffn_down", h)?;
        net.residual(x, h)
    })?;
    net.head(embedding, x)
}

fn gated_delta_net(net: &mut Builder, x: Rows) -> Result<Rows> {
    let size = |name| net.settings.size(name, None);
    let (width, taps) = (size("ssm.state_size")?, size("ssm.conv_kernel")?);
    let (key_heads, heads) = (size("ssm.group_count")?, size("ssm.time_step_rank")?);
    let (inner, mixed_width) = (size("ssm.inner_size")?, (2 * key_heads + heads) * width);
    ensure!(
        inner == heads * width && heads.is_multiple_of(key_heads),
        Unsupported,
        "DeltaNet has {inner} channels in {heads} heads of values, and {key_heads} heads of keys with \
         {width} each, but all heads must be equally wide, and share the keys evenly"
    );
    let parts = [("attn_qkv", mixed_width), ("attn_gate", inner)];
    let [mixed, gates] = net.project_all(parts, Some("attn_qkv_gate"), x)?;
    let parts = [("ssm_beta", heads), ("ssm_alpha", heads)];
    let [rates, steps] = net.project_all(parts, Some("ssm_beta_alpha"), x)?;

    let conv =
        CausalConv::new(mixed.columns, &net.floats("ssm_conv1d.weight", &[mixed_width, taps])?);
    let mixed = net.node("ssm_conv1d", conv, &[mixed.value])?;
    let rule = DeltaRule {
        key_heads,
        width,
        rates: rates.columns,
        steps: steps.columns,
        decays: net.floats("ssm_a", &[heads])?,
        step_biases: net.floats("ssm_dt.bias", &[heads])?,
        epsilon: net.sizes.epsilon,
        id: StateId::unique(),
    };
    let recalled = x.then(net.node("ssm", rule, &[mixed, rates.value, steps.value])?, inner);
    let recalled = net.take_heads(recalled, [width; 2], Some("ssm_norm"), None)?;
    net.gate(Gate::Silu, gates, recalled)
}
