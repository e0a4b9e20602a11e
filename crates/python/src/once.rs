//! Values that are made on first use, in a way that a fork cannot leave half done.
//!
//! PyO3's own cell gives up the GIL as it starts to fill. A thread that takes the GIL then, and forks,
//! leaves a child that waits on that cell forever.

use once_cell::race::OnceBox;
use pyo3::prelude::*;

/// A Python object that is made on first use. Threads may each make one, and the first is kept.
pub(crate) struct Once<T>(OnceBox<Py<T>>);

impl<T> Once<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub(crate) fn get_or_make<'py, E>(
        &self,
        py: Python<'py>,
        make: impl FnOnce() -> Result<Bound<'py, T>, E>,
    ) -> Result<&Bound<'py, T>, E> {
        Ok(self.0.get_or_try_init(|| Ok(Box::new(make()?.unbind())))?.bind(py))
    }
}

/// Like `pyo3::intern!`.
macro_rules! intern {
    ($py:expr, $text:literal) => {{
        static TEXT: $crate::once::Once<pyo3::types::PyString> = $crate::once::Once::new();
        let make = || Ok::<_, std::convert::Infallible>(pyo3::types::PyString::intern($py, $text));
        let Ok(text) = TEXT.get_or_make($py, make);
        text
    }};
}

pub(crate) use intern;
