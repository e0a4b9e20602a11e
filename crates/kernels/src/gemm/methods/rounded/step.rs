//! How a step's exact sums join the floats so far. Every kernel for rounded inputs does it here.

use super::input::Trailer;
use crate::quant::strip::Block;
use crate::simd::{Target, Vector};

/// A [`Trailer`] in each lane.
#[derive(Clone, Copy)]
pub(super) struct Inputs<V> {
    pub scale: V,
    pub total: V,
}

impl<V: Vector> Inputs<V> {
    #[inline(always)]
    pub(super) fn splat<T: Target<Vector = V>>(target: T, trailer: &Trailer) -> Self {
        Self { scale: target.splat(trailer.scale), total: target.splat(trailer.total) }
    }

    /// For a step within one block. A shift is an offset, or else a zero point with its sign changed.
    #[inline(always)]
    pub(super) fn add(self, has_offsets: bool, sums: V, exact: V, block: Block<V>) -> V {
        let (Self { scale, total }, Block { scales, shifts }) = (self, block);
        let (exact, both) = (exact.i32_to_f32(), scale.mul_f32(scales));
        match has_offsets {
            true => scale.mul_f32(total).mul_add_f32(shifts, exact.mul_add_f32(both, sums)),
            false => total.mul_add_f32(shifts, exact).mul_add_f32(both, sums),
        }
    }

    /// The same bits, where the zero point is a whole number that `exact` has allowed for.
    #[inline(always)]
    pub(super) fn add_centered(self, sums: V, exact: V, scales: V) -> V {
        exact.i32_to_f32().mul_add_f32(self.scale.mul_f32(scales), sums)
    }

    /// For a step of several blocks, whose inner scales are in `exact`. `totals` has each block's sum of
    /// inputs times its inner offset, or else times its inner scale. In that case the shifts are integers.
    #[inline(always)]
    pub(super) fn add_outer(
        self,
        has_offsets: bool,
        sums: V,
        [exact, totals]: [V; 2],
        Block { scales, shifts }: Block<V>,
    ) -> V {
        let both = self.scale.mul_f32(scales);
        match has_offsets {
            true => {
                let sums = exact.i32_to_f32().mul_add_f32(both, sums);
                totals.i32_to_f32().mul_add_f32(self.scale.mul_f32(shifts), sums)
            }
            false => self.add_centered(sums, exact.add_i32(totals.mul_i32(shifts)), scales),
        }
    }
}
