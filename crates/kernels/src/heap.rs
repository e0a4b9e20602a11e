//! Hints to the system about memory.

/// Gives back the pages of freed blocks that lie between live ones, which glibc would keep. Loading
/// a model leaves many such holes. Elsewhere this does nothing.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's signature. The function is thread-safe, and touches no live block.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

/// Asks Linux to back a new buffer with huge pages, which are quicker to make and to stream through.
/// Elsewhere this does nothing.
pub(crate) fn ask_for_huge_pages<T>(buffer: &mut [T]) {
    #[cfg(target_os = "linux")]
    {
        use std::ffi::{c_int, c_void};

        const HUGE_PAGE: usize = 2 << 20;
        const MADV_HUGEPAGE: c_int = 14;

        unsafe extern "C" {
            fn madvise(address: *mut c_void, len: usize, advice: c_int) -> c_int;
        }
        let skipped = buffer.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let len = size_of_val(buffer).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if len > 0 {
            // SAFETY: the range is within the buffer, and this advice changes no contents. A refusal is harmless.
            unsafe { madvise(buffer.as_mut_ptr().byte_add(skipped).cast(), len, MADV_HUGEPAGE) };
        }
    }
    let _ = buffer;
}
