//! What table lookup needs to know about a band's codes, apart from their tables.

use fearless_simd::{dispatch, prelude::*, u8x64};
use fearless_simd_macros::simd;

use super::lookup::Lookup;
use crate::Isa;

/// Codes that are added up together.
pub(super) const PIECE: usize = 64;

#[derive(Default)]
pub(super) struct Windows {
    /// What the window at each staged pixel adds to every filter's sum.
    pub terms: Vec<i32>,
    pixel_terms: Vec<i32>,
}

impl Windows {
    /// Finds the terms for the `codes` of some `pixels`. Returns how many codes a burst can take, if
    /// that is known to be a whole number of pieces.
    ///
    /// No burst's sum exceeds the sum of its codes times the largest digit. Real codes are mostly
    /// small, so this allows bursts about twice as long as the largest possible codes would.
    pub(super) fn survey(
        &mut self,
        isa: Isa,
        lookup: Lookup,
        (codes, pixels): (&[u8], usize),
        taps: &[usize],
    ) -> Option<usize> {
        let channels = codes.len() / pixels;
        self.pixel_terms.clear();
        self.pixel_terms.resize(pixels, 0);
        self.terms.clear();
        self.terms.resize(pixels - taps[taps.len() - 1], 0);
        if channels == 0 {
            return None;
        }
        let heaviest = dispatch!(isa.level, simd => add_up(simd, self, codes, lookup.least, taps));
        let pieces = usize::from(u8::MAX) / (heaviest * lookup.top_digit).max(1);
        channels.is_multiple_of(PIECE).then_some(pieces * PIECE)
    }
}

/// Adds up each pixel's codes and then each window's pixels. Returns the largest sum of a piece.
#[simd]
fn add_up<S: Simd>(
    simd: S,
    Windows { terms, pixel_terms }: &mut Windows,
    codes: &[u8],
    weight: i32,
    taps: &[usize],
) -> usize {
    let (channels, mut heaviest) = (codes.len() / pixel_terms.len(), 0);
    for (term, pixel) in pixel_terms.iter_mut().zip(codes.chunks_exact(channels)) {
        let (pieces, rest) = pixel.as_chunks::<PIECE>();
        let mut sum = 0;
        for piece in pieces {
            // Two codes fit in a byte, since two entries of a table do.
            let (low, high) = u8x64::load_array_ref(simd, piece).split();
            let piece: i32 = (low + high).to_array().iter().map(|&pair| i32::from(pair)).sum();
            (sum, heaviest) = (sum + piece, heaviest.max(piece));
        }
        if !rest.is_empty() {
            sum += rest.iter().map(|&code| i32::from(code)).sum::<i32>();
        }
        *term = sum * weight;
    }
    for &tap in taps {
        for (window, pixel) in terms.iter_mut().zip(&pixel_terms[tap..]) {
            *window += pixel;
        }
    }
    heaviest as usize
}
