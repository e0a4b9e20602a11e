//! Returning freed memory to the system.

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
