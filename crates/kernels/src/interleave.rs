//! Turning a few planes, such as an image's colours, into pixels.

use crate::Isa;

/// Sets `out[i * N + plane] = planes[plane][i]`.
pub fn interleave<T: Copy, const N: usize>(isa: Isa, planes: [&[T]; N], out: &mut [T]) {
    let (pixels, _) = out.as_chunks_mut::<N>();
    isa.vectorize(
        #[inline(always)]
        move || {
            let planes = planes.map(|plane| &plane[..pixels.len()]);
            for index in 0..pixels.len() {
                // A whole pixel of bytes would be built as one integer, which is stored in pieces.
                for plane in 0..N {
                    pixels[index][plane] = planes[plane][index];
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_interleaves_every_length() {
        for (isa, len) in
            Isa::supported().into_iter().flat_map(|isa| (0..=80).map(move |len| (isa, len)))
        {
            let planes =
                [0, 1, 2].map(|plane| (0..len).map(|index| 3 * index + plane).collect::<Vec<u8>>());
            let mut out = vec![0; 3 * usize::from(len)];
            interleave(isa, planes.each_ref().map(Vec::as_slice), &mut out);
            assert!(out.into_iter().eq(0..3 * len), "{isa:?}, length {len}");
        }
    }
}
