//! A layer's attention, from its normalized input to the heads' results.

use super::builder::{Builder, Rows};
use super::rotation::Rotation;
use crate::error::Result;
use crate::ops::attention::{Attention, Heads, Scoring};
use crate::ops::decoder::{Columns, Gate, HeadNorm, TakeHeads};

/// What differs between architectures.
#[derive(Clone, Copy)]
pub(super) struct Design {
    pub rotation: Rotation,
    /// Whether each head of queries and keys is normalized.
    pub has_head_norms: bool,
    /// Whether each head of queries is followed by one of gates for its result.
    pub is_gated: bool,
    pub window: Option<usize>,
    pub scale: Option<f32>,
}

impl Design {
    pub(super) fn new(rotation: Rotation) -> Self {
        Self { rotation, has_head_norms: false, is_gated: false, window: None, scale: None }
    }
}

impl Builder<'_> {
    pub(super) fn attention(&mut self, design: Design, x: Rows) -> Result<Rows> {
        let heads = Heads { queries: self.sizes.query_heads, keys: self.sizes.key_heads };
        let width = self.sizes.head_width;
        let (stride, shared) =
            (if design.is_gated { 2 * width } else { width }, heads.keys * width);
        let parts = [("attn_q", heads.queries * stride), ("attn_k", shared), ("attn_v", shared)];
        let [projected, keys, values] = self.project_all(parts, Some("attn_qkv"), x)?;

        let (rotation, norm) =
            (Some(design.rotation), |name| design.has_head_norms.then_some(name));
        let queries = self.take_heads(projected, [width, stride], norm("attn_q_norm"), rotation)?;
        let queries = if self.is_last_layer() { self.crop(queries)? } else { queries };
        let keys = self.take_heads(keys, [width; 2], norm("attn_k_norm"), rotation)?;
        let values = self.take_heads(values, [width; 2], None, None)?;

        let scale = self.settings.factor("attention.scale")?.or(design.scale);
        let op = Attention::cached(heads, design.window, Scoring { scale, ..Scoring::default() });
        let value = self.node("attention", op, &[queries.value, keys.value, values.value])?;
        let mixed = Rows { value, ..queries };
        if !design.is_gated {
            return Ok(mixed);
        }
        let columns = Columns { first: projected.columns.first + width, ..projected.columns };
        let gates = self.take_heads(Rows { columns, ..projected }, [width, stride], None, None)?;
        self.gate(Gate::Sigmoid, gates, mixed)
    }

    /// Takes a head of some `width` from each `stride` columns, with any `norm` and `rotation`.
    pub(super) fn take_heads(
        &mut self,
        x: Rows,
        [width, stride]: [usize; 2],
        norm: Option<&str>,
        rotation: Option<Rotation>,
    ) -> Result<Rows> {
        let gain = norm.map(|name| self.floats(&format!("{name}.weight"), &[width])).transpose()?;
        let count = x.width() / stride;
        let op = TakeHeads {
            head: Columns { len: width, ..x.columns },
            count,
            stride,
            norm: gain.map(|gain| HeadNorm { gain, epsilon: self.sizes.epsilon }),
            pairing: rotation.map(|rotation| rotation.pairing),
        };
        let angles = rotation.iter().flat_map(|rotation| [rotation.cos, rotation.sin]);
        let inputs = Vec::from_iter([x.value].into_iter().chain(angles));
        Ok(x.then(self.node("heads", op, &inputs)?, count * width))
    }
}
