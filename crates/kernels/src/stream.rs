//! Writing whole cache lines, past the cache if the output is too large to stay there.
//!
//! An ordinary store first reads the line that it changes, which doubles the traffic to memory.

use std::marker::PhantomData;

use crate::prefetch::{prefetch, prefetch_far};

/// The words of a cache line.
pub(crate) const LINE: usize = 16;

/// How an output is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Into the cache, where the next reader finds it.
    Cached,
    /// Straight to memory, on CPUs that need to be told.
    Streaming,
}

impl Stores {
    /// The better way to write an output of this size.
    pub fn for_bytes(bytes: usize) -> Self {
        // A core of Intel's Skylake and Cascade Lake servers streams more slowly than it reads and
        // writes. They are the CPUs that have AVX-512 without VBMI.
        #[cfg(target_arch = "x86_64")]
        if bytes >= 16 << 20
            && (!is_x86_feature_detected!("avx512bw") || is_x86_feature_detected!("avx512vbmi"))
        {
            return Self::Streaming;
        }
        let _ = bytes;
        Self::Cached
    }
}

/// An output that is written from start to end, past the cache.
///
/// It stays on the thread that made it, since the fence at its end orders no other thread's stores:
///
/// ```compile_fail,E0277
/// fn send<T: Send>() {}
/// send::<demitasse_kernels::Stream>();
/// ```
#[derive(Debug)]
pub struct Stream<'a> {
    unwritten: &'a mut [u8],
    not_send: PhantomData<*mut ()>,
}

impl Stream<'_> {
    /// The bytes of one store. Pieces that are multiples of it are the quickest.
    pub const STORE: usize = 16;

    /// Lends `write` a stream into each of `outputs`.
    pub fn fill<'a>(
        outputs: impl IntoIterator<Item = &'a mut [u8]>,
        write: impl FnOnce(&mut [Stream]),
    ) {
        #[cfg(target_arch = "x86_64")]
        let _fence = x86::Fence;
        write(
            &mut outputs
                .into_iter()
                .map(|unwritten| Stream { unwritten, not_send: PhantomData })
                .collect::<Vec<_>>(),
        );
    }

    /// Writes `piece` next. Meanwhile it prefetches as many bytes of both of `upcoming`, since
    /// memory is at its fastest when it is read and written at once.
    pub fn append(&mut self, piece: &[u8], upcoming: [&[u8]; 2]) {
        let out = self.unwritten.split_off_mut(..piece.len()).expect("the piece fits");
        let (out_head, stores, out_tail) = bytemuck::pod_align_to_mut::<u8, Store>(out);
        let (head, rest) = piece.split_at(out_head.len());
        let (body, tail) = rest.split_at(size_of_val(stores));
        out_head.copy_from_slice(head);
        /// Bytes that are only one piece off may not arrive in time.
        const AHEAD: usize = 4096;
        const STEP: usize = 4 * LINE / Stream::STORE;
        let ((lines, last), (sources, last_source)) =
            (stores.as_chunks_mut::<STEP>(), body.as_chunks::<{ 4 * LINE }>());
        for (index, (line, source)) in lines.iter_mut().zip(sources).enumerate() {
            for input in upcoming {
                prefetch_far(input.as_ptr().wrapping_add(AHEAD + index * source.len()));
            }
            Self::store(source, line);
        }
        Self::store(last_source, last);
        out_tail.copy_from_slice(tail);
    }

    #[inline(always)]
    fn store(bytes: &[u8], out: &mut [Store]) {
        for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks::<{ Stream::STORE }>().0) {
            // SAFETY: every x86-64 CPU has SSE2, and a reference is valid and aligned. Only `append`
            // calls this, on memory that nothing can touch again until `fill` has dropped its fence,
            // which it does on this thread.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_stream_si128(
                    std::ptr::from_mut(out).cast(),
                    bytemuck::cast(bytes),
                );
            }
            #[cfg(not(target_arch = "x86_64"))]
            out.0.copy_from_slice(&bytes);
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(16))]
struct Store([u8; Stream::STORE]);

/// Sets `out[i] = one(inputs[i])`. `line` must do the same for a whole line.
#[inline(always)]
pub(crate) fn map_lines<A: Copy>(
    inputs: &[A],
    out: &mut [u32],
    stores: Stores,
    one: impl Fn(A) -> u32,
    line: impl Fn(&[A; LINE]) -> [u32; LINE],
) {
    assert_eq!(inputs.len(), out.len());
    let (out_head, lines, out_tail) = bytemuck::pod_align_to_mut::<u32, CacheLine>(out);
    let (head, rest) = inputs.split_at(out_head.len());
    let (body, tail) = rest.split_at(lines.len() * LINE);
    for (inputs, out) in [(head, out_head), (tail, out_tail)] {
        out.iter_mut().zip(inputs).for_each(|(out, &input)| *out = one(input));
    }
    let body = body.as_chunks().0;
    match stores {
        #[cfg(target_arch = "x86_64")]
        Stores::Streaming => x86::stream(body, lines, line),
        _ => {
            const LINES_AHEAD: usize = 32;

            for (out, inputs) in lines.iter_mut().zip(body) {
                prefetch(std::slice::from_ref(out), LINES_AHEAD);
                *out = CacheLine(line(inputs));
            }
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u32; LINE]);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    use super::{CacheLine, LINE};
    use crate::prefetch;

    /// How many lines ahead their input is prefetched.
    const AHEAD: usize = 64;

    /// Orders streaming stores before whatever follows, even if that is a panic.
    pub(super) struct Fence;

    impl Drop for Fence {
        fn drop(&mut self) {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { _mm_sfence() }
        }
    }

    #[inline(always)]
    pub(super) fn stream<A>(
        inputs: &[A],
        lines: &mut [CacheLine],
        line: impl Fn(&A) -> [u32; LINE],
    ) {
        let _fence = Fence;
        for (out, input) in lines.iter_mut().zip(inputs) {
            prefetch(std::slice::from_ref(input), AHEAD);
            let quarters: [__m128i; 4] = bytemuck::cast(line(input));
            for (out, quarter) in
                bytemuck::cast_mut::<_, [__m128i; 4]>(out).iter_mut().zip(quarters)
            {
                // SAFETY: every x86-64 CPU has SSE2, and a reference is valid and aligned. Nothing
                // else can touch `lines` until `_fence` has been dropped.
                unsafe { _mm_stream_si128(out, quarter) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_size_land_in_order_at_any_alignment() {
        let bytes: Vec<u8> = (1..=250).collect();
        for (offset, piece) in
            (0..17).flat_map(|offset| [1, 16, 67, 250].map(|piece| (offset, piece)))
        {
            let mut out = vec![0; offset + bytes.len()];
            Stream::fill([&mut out[offset..]], |streams| {
                bytes.chunks(piece).for_each(|piece| streams[0].append(piece, [&bytes, &[]]));
            });
            assert_eq!(out[offset..], bytes, "pieces of {piece} from {offset}");
        }
    }
}
