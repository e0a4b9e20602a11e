//! Writing whole cache lines, past the cache if the output is too large to stay there.
//!
//! An ordinary store first reads the line that it changes, which doubles the traffic to memory.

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
        if bytes < 16 << 20 { Self::Cached } else { Self::Streaming }
    }
}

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
    let (out_head, lines, out_tail) = bytemuck::pod_align_to_mut::<u32, Line>(out);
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
            for (out, inputs) in lines.iter_mut().zip(body) {
                *out = Line(line(inputs));
            }
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u32; LINE]);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    use super::{LINE, Line};

    /// Orders streaming stores before whatever follows, even if that is a panic.
    struct Fence;

    impl Drop for Fence {
        fn drop(&mut self) {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { _mm_sfence() }
        }
    }

    #[inline(always)]
    pub(super) fn stream<A>(inputs: &[A], lines: &mut [Line], line: impl Fn(&A) -> [u32; LINE]) {
        let _fence = Fence;
        for (out, input) in lines.iter_mut().zip(inputs) {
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
