//! From the caller's pointers to references. Each function refuses a null or misaligned pointer,
//! which it calls `name`, and relies on the caller for the rest.

use std::ffi::{c_char, CStr};
use std::fmt::Display;

use crate::status::{guard, invalid, Failure};

/// Checks a pointer to `count` items.
pub(crate) fn check<T>(pointer: *const T, count: usize, name: impl Display) -> Result<(), Failure> {
    let fault = if pointer.is_null() {
        "is a null pointer".into()
    } else if !pointer.is_aligned() {
        format!("is not aligned to {} bytes", align_of::<T>())
    } else if count.saturating_mul(size_of::<T>()) > isize::MAX as usize {
        format!("has the length {count}, which is more than memory can hold")
    } else {
        return Ok(());
    };
    Err(invalid(format!("{name} {fault}")))
}

/// # Safety
///
/// Unless it is null, `pointer` leads to `count` items that nothing changes during `'a`.
pub(crate) unsafe fn slice<'a, T>(
    pointer: *const T,
    count: usize,
    name: impl Display,
) -> Result<&'a [T], Failure> {
    if count == 0 {
        return Ok(&[]);
    }
    check(pointer, count, name)?;
    // SAFETY: `check` and the caller's promise cover what it needs.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// # Safety
///
/// Unless it is null, `pointer` leads to a string that nothing changes during `'a`.
pub(crate) unsafe fn text<'a>(
    pointer: *const c_char,
    name: impl Display,
) -> Result<&'a str, Failure> {
    check(pointer, 1, &name)?;
    // SAFETY: `check` and the caller's promise cover what it needs.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_str().map_err(|_| invalid(format!("{name} is {text:?}, but must be UTF-8")))
}

/// # Safety
///
/// Unless it is null, `pointer` may be written to.
pub(crate) unsafe fn store<T>(pointer: *mut T, value: T, name: &str) -> Result<(), Failure> {
    check(pointer, 1, name)?;
    // SAFETY: `check` and the caller's promise cover what it needs.
    unsafe { pointer.write(value) };
    Ok(())
}

/// # Safety
///
/// Unless it is null, `pointer` leads to a value that nothing else uses during `'a`.
pub(crate) unsafe fn exclusive<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T, Failure> {
    check(pointer, 1, name)?;
    // SAFETY: `check` and the caller's promise cover what it needs.
    Ok(unsafe { &mut *pointer })
}

/// Gives the caller what `make` makes, or else a null pointer.
///
/// # Safety
///
/// Unless it is null, `target` may be written to.
pub(crate) unsafe fn give<T>(
    target: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for the pointer.
    let write = |pointer| unsafe { store(target, pointer, name) };
    write(std::ptr::null_mut())?;
    write(Box::into_raw(Box::new(make()?)))
}

/// Drops what [`give`] gave. A null pointer is ignored.
///
/// # Safety
///
/// Nothing uses `pointer` now or later.
pub(crate) unsafe fn free<T>(pointer: *mut T) {
    guard(|| {
        if !pointer.is_null() {
            // SAFETY: it was made from a box, and the caller gives it up.
            drop(unsafe { Box::from_raw(pointer) });
        }
        Ok(())
    });
}
