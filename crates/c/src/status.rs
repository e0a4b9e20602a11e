//! How a call reports its failure.

use std::cell::RefCell;
use std::ffi::{c_char, CString};
use std::panic::{catch_unwind, AssertUnwindSafe};

use engine::ErrorKind;

/// How a call ended. Unless it is `DEMITASSE_OK`, `demitasse_last_error` says why.
pub type DemitasseStatus = i32;

/// The call succeeded.
pub const DEMITASSE_OK: DemitasseStatus = 0;
/// A null pointer, or a wrong name, type, shape or value.
pub const DEMITASSE_INVALID: DemitasseStatus = 1;
/// A file cannot be read.
pub const DEMITASSE_IO: DemitasseStatus = 2;
/// The model is damaged, or uses something that is not implemented.
pub const DEMITASSE_BAD_MODEL: DemitasseStatus = 3;
/// Something does not fit within the memory limit.
pub const DEMITASSE_MEMORY: DemitasseStatus = 4;
/// An output does not fit in its buffer.
pub const DEMITASSE_SHORT_BUFFER: DemitasseStatus = 5;
/// A bug in demitasse.
pub const DEMITASSE_BUG: DemitasseStatus = 6;
/// The call took longer than its timeout.
pub const DEMITASSE_TIMED_OUT: DemitasseStatus = 7;

static NO_TEXT: c_char = 0;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// The message of this thread's latest failure, in UTF-8, or an empty string if it has had none.
/// It is valid until the thread's next failure.
#[no_mangle]
pub extern "C" fn demitasse_last_error() -> *const c_char {
    // The message is gone if the call comes from a destructor, as the thread ends.
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(&NO_TEXT)
}

pub(crate) struct Failure {
    pub status: DemitasseStatus,
    pub message: String,
}

pub(crate) fn invalid(message: String) -> Failure {
    Failure { status: DEMITASSE_INVALID, message }
}

impl From<engine::Error> for Failure {
    fn from(error: engine::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Io => DEMITASSE_IO,
            ErrorKind::Format | ErrorKind::Unsupported => DEMITASSE_BAD_MODEL,
            ErrorKind::Memory => DEMITASSE_MEMORY,
            ErrorKind::TimedOut => DEMITASSE_TIMED_OUT,
            _ => DEMITASSE_INVALID,
        };
        Self { status, message: error.to_string() }
    }
}

/// Runs the body of an exported function, and turns its error or its panic into a status.
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Failure>) -> DemitasseStatus {
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return DEMITASSE_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Failure { status: DEMITASSE_BUG, message: format!("a bug in demitasse: {text}") }
        }
    };
    let message = CString::new(failure.message.replace('\0', "\\0")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    failure.status
}
