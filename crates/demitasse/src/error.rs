//! The one error type.

use std::path::Path;
use std::{fmt, io};

/// A message quotes names and lists from a file, which may be of any length.
const MAX_MESSAGE_BYTES: usize = 4096;

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What was wrong, for callers that handle some errors differently from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An index or a code is out of range.
    Index,
    /// A tensor has the wrong element type.
    Type,
    /// A shape, an argument or a value breaks a rule.
    Value,
    /// A file is damaged, or is not in the format that it should be in.
    Format,
    /// A model is valid, but uses something that demitasse does not implement.
    Unsupported,
    /// A file cannot be read or written. The error's `source` is the [`io::Error`].
    Io,
    /// Something does not fit in memory, or within the limit on it.
    Memory,
    /// A callback asked to stop.
    Interrupted,
    /// A run or a load took longer than its timeout.
    TimedOut,
}

/// A refusal, whose message gives the value, its place and the rule that it breaks.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    io: Option<io::Error>,
    signal: Option<Signal>,
}

/// A condition that the engine recovers from by taking another path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// An output's shape depends on values that only a run will have.
    NeedsValues,
    /// A quantizer met a value that no level stands for: a NaN that it would pass on, or a number
    /// beyond the reach of its thresholds.
    HasNoLevel,
}

/// Returns an error of the given [`ErrorKind`], with a message as for `format!`.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+)))
    };
}

/// Like [`bail!`], unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($kind, $($message)+);
        }
    };
}

pub(crate) use {bail, ensure};

impl Error {
    /// What was wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = abridged(message.into(), MAX_MESSAGE_BYTES);
        Self(Box::new(Details { kind, message, io: None, signal: None }))
    }

    /// `action` is a verb, such as "read".
    pub(crate) fn io(action: &str, path: &Path, cause: io::Error) -> Self {
        let mut error = Self::new(ErrorKind::Io, format!("cannot {action} {path:?}: {cause}"));
        error.0.io = Some(cause);
        error
    }

    pub(crate) fn from_signal(signal: Signal) -> Self {
        let message = match signal {
            Signal::NeedsValues => "the shape depends on values that are not known yet",
            Signal::HasNoLevel => "a value is NaN or too large, and has no level",
        };
        let mut error = Self::new(ErrorKind::Value, message);
        error.0.signal = Some(signal);
        error
    }

    pub(crate) fn is(&self, signal: Signal) -> bool {
        self.0.signal == Some(signal)
    }

    /// Puts the place where the error arose in front of its message.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.message = abridged(format!("{place}: {}", self.0.message), MAX_MESSAGE_BYTES);
        self
    }
}

/// `text`, without its middle if it has more than about `limit` bytes.
pub(crate) fn abridged(text: String, limit: usize) -> String {
    if text.len() <= limit {
        return text;
    }
    let [head, tail] = [limit / 2, text.len() - limit / 2].map(|at| text.floor_char_boundary(at));
    format!("{} ... {}", &text[..head], &text[tail..])
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.io.as_ref().map(|cause| cause as _)
    }
}
