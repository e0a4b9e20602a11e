//! Products by multiplication. A step spreads four bytes of a pixel over a vector of 16 filters.

use fearless_simd::{f32x16, i16x32, i32x16, prelude::*, u8x64, u16x32, u32x16};

use super::arithmetic::{Arithmetic, add};

#[inline(always)]
fn spread<S: Simd>(simd: S, input: &[u8; 4]) -> u32x16<S> {
    u32x16::splat(simd, u32::from_ne_bytes(*input))
}

/// Four unsigned bytes against signed ones, summed in pairs as 16-bit integers.
#[derive(Clone, Copy)]
pub(super) struct ByteProducts;

impl Arithmetic for ByteProducts {
    type Input = [u8; 4];
    type Wide<S: Simd> = i32x16<S>;
    const BLOCK: usize = 16;
    const WIDENS_OFTEN: bool = false;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> i32x16<S> {
        i32x16::splat(simd, 0)
    }

    #[inline(always)]
    fn step<S: Simd>(narrow: u8x64<S>, input: &[u8; 4], weights: u8x64<S>) -> u8x64<S> {
        add(narrow, byte_pair_products(spread(narrow.simd, input).bitcast(), weights))
    }

    #[inline(always)]
    fn widen<S: Simd>(wide: i32x16<S>, narrow: u8x64<S>) -> i32x16<S> {
        wide + narrow.bitcast::<i16x32<S>>().pairwise_widening_add()
    }

    #[inline(always)]
    fn sums<S: Simd>(self, wide: i32x16<S>, _: usize) -> i32x16<S> {
        wide
    }
}

/// Multiplies unsigned bytes by signed ones, and adds neighbours. No sum may overflow.
#[inline(always)]
fn byte_pair_products<S: Simd>(unsigned: u8x64<S>, signed: u8x64<S>) -> i16x32<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(products) = super::x86::byte_pair_products(unsigned, signed) {
        return products;
    }
    let (unsigned, signed): (u16x32<S>, i16x32<S>) = (unsigned.bitcast(), signed.bitcast());
    (unsigned & 0xff).cast_signed() * (signed << 8 >> 8)
        + (unsigned >> 8).cast_signed() * (signed >> 8)
}

/// Two 16-bit integers against two, summed as 32-bit integers.
#[derive(Clone, Copy)]
pub(super) struct WordProducts;

/// One float against one.
#[derive(Clone, Copy)]
pub(super) struct FloatProducts;

/// Implements a method whose sums are 32 bits wide from the start.
macro_rules! full_width {
    ($name:ty, is_float = $is_float:literal, |$sums:ident: $vector:ident, $input:ident, $weights:ident| $step:expr) => {
        impl Arithmetic for $name {
            type Input = [u8; 4];
            type Wide<S: Simd> = i32x16<S>;
            const BLOCK: usize = 16;
            const WIDENS_OFTEN: bool = false;
            const IS_FLOAT: bool = $is_float;

            #[inline(always)]
            fn zero<S: Simd>(simd: S) -> i32x16<S> {
                i32x16::splat(simd, 0)
            }

            #[inline(always)]
            fn step<S: Simd>(narrow: u8x64<S>, input: &[u8; 4], $weights: u8x64<S>) -> u8x64<S> {
                let ($sums, $input): ($vector<S>, _) =
                    (narrow.bitcast(), spread(narrow.simd, input));
                $step.bitcast()
            }

            #[inline(always)]
            fn widen<S: Simd>(_: i32x16<S>, narrow: u8x64<S>) -> i32x16<S> {
                narrow.bitcast()
            }

            #[inline(always)]
            fn sums<S: Simd>(self, wide: i32x16<S>, _: usize) -> i32x16<S> {
                wide
            }
        }
    };
}

full_width!(WordProducts, is_float = false, |sums: u8x64, input, weights| {
    // Arm has no instruction for the pairs, and imitating one takes twice as many as this, and spills.
    let products = if cfg!(target_arch = "aarch64") {
        let (input, weights): (i32x16<S>, i32x16<S>) = (input.bitcast(), weights.bitcast());
        (input << 16 >> 16) * (weights << 16 >> 16) + (input >> 16) * (weights >> 16)
    } else {
        input.bitcast::<i16x32<S>>().pairwise_dot_product(weights.bitcast::<i16x32<S>>())
    };
    add(sums, products)
});

full_width!(FloatProducts, is_float = true, |sums: f32x16, input, weights| {
    input.bitcast::<f32x16<S>>().mul_add(weights.bitcast::<f32x16<S>>(), sums)
});
