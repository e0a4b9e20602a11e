//! `Session` and `Generation`.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use demitasse::{Finish, Logits};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::arguments::{Keywords, Prompt, tokens as tokens_from};
use crate::arguments;
use crate::arrays::into_numpy;
use crate::errors::OrRaise;
use crate::interrupt::interruptible;

/// One sequence of tokens and its cache, from `LanguageModel.session`. `len` counts the tokens.
///
/// Each thread needs its own. A call that finds it in use raises RuntimeError.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct Session(Arc<Mutex<demitasse::Session>>);

/// Nothing waits for the lock, since a forked child could inherit it held.
fn claim<'a, T>(shared: &'a Mutex<T>, name: &str) -> PyResult<MutexGuard<'a, T>> {
    shared.try_lock().map_err(|error| {
        PyRuntimeError::new_err(match error {
            TryLockError::WouldBlock => format!("the {name} is in use; each thread needs its own"),
            TryLockError::Poisoned(_) => format!("an earlier call left the {name} unusable"),
        })
    })
}

impl Session {
    pub(super) fn new(model: &demitasse::LanguageModel) -> Self {
        Self(Arc::new(Mutex::new(model.session())))
    }

    pub(super) fn start(
        &self,
        prompt: &Bound<'_, PyAny>,
        keywords: &Keywords,
    ) -> PyResult<Generation> {
        let (py, prompt, options) = (prompt.py(), Prompt::new(prompt)?, keywords.options()?);
        let model = claim(&self.0, "session")?.model().clone();
        let generation = py.detach(|| {
            demitasse::Generation::new(&model, &prompt.encode(model.tokenizer()?)?, &options)
        });
        Ok(Generation { session: Arc::clone(&self.0), inner: Mutex::new(generation.or_raise()?) })
    }
}

#[pymethods]
impl Session {
    /// Append `tokens`, and return the last one's logits, which predict the next token. With
    /// `all_logits=True` there is a row for each.
    ///
    /// Logits are the same bits however the tokens are split between calls. A token out of range
    /// raises IndexError, a full context ValueError, and a call that takes more than `timeout`
    /// seconds TimeoutError. After any error, or Ctrl-C, the session is as it was.
    #[pyo3(signature = (tokens, all_logits=false, *, timeout=None))]
    fn feed<'py>(
        &self,
        tokens: &Bound<'py, PyAny>,
        all_logits: bool,
        timeout: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, tokens) = (tokens.py(), tokens_from(tokens)?);
        let timeout = timeout.map(arguments::timeout).transpose()?;
        let rows = if all_logits { Logits::All } else { Logits::Last };
        let session = &mut *claim(&self.0, "session")?;
        into_numpy(py, interruptible(py, timeout, |run| session.feed_with(&tokens, rows, run))?)
    }

    /// Keep the first `length` tokens, and forget the rest.
    fn rewind(&self, length: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, length) = (length.py(), arguments::size(length, "length")?);
        let session = &mut *claim(&self.0, "session")?;
        py.detach(|| session.rewind(length)).or_raise()
    }

    /// The tokens so far.
    #[getter]
    fn tokens(&self) -> PyResult<Vec<u32>> {
        Ok(claim(&self.0, "session")?.tokens().to_vec())
    }

    /// Like `LanguageModel.generate`, with this session's cache.
    ///
    /// The prompt is the whole sequence, so a chat passes all of its messages each time. The session
    /// keeps the tokens that it has in common with the start of the prompt, and forgets the rest.
    #[pyo3(signature = (prompt, *, max_tokens=None, temperature=None, top_k=None, top_p=None, seed=None, stop=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn generate(
        &self,
        prompt: &Bound<'_, PyAny>,
        max_tokens: Option<&Bound<'_, PyAny>>,
        temperature: Option<&Bound<'_, PyAny>>,
        top_k: Option<&Bound<'_, PyAny>>,
        top_p: Option<&Bound<'_, PyAny>>,
        seed: Option<&Bound<'_, PyAny>>,
        stop: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Generation> {
        let keywords = Keywords { max_tokens, temperature, top_k, top_p, seed, stop };
        self.start(prompt, &keywords)
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(claim(&self.0, "session")?.len())
    }

    fn __repr__(&self) -> String {
        let state = self.__len__().map_or("in use".into(), |len| format!("of {len} tokens"));
        format!("<demitasse.Session {state}>")
    }
}

/// An answer that is computed as it is read, from `generate`. It yields pieces of text.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct Generation {
    session: Arc<Mutex<demitasse::Session>>,
    inner: Mutex<demitasse::Generation>,
}

#[pymethods]
impl Generation {
    /// The tokens of the answer so far, with any that ended it.
    #[getter]
    fn tokens(&self) -> PyResult<Vec<u32>> {
        Ok(claim(&self.inner, "generation")?.tokens().to_vec())
    }

    /// Why the answer ended: "end_token", "stop" or "max_tokens". Until then it is None.
    #[getter]
    fn finish(&self) -> PyResult<Option<&'static str>> {
        Ok(claim(&self.inner, "generation")?.finish().map(|finish| match finish {
            Finish::Stop => "stop",
            Finish::MaxTokens => "max_tokens",
            _ => "end_token",
        }))
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<String>> {
        // `str.join` runs no handlers between items, and one token is too short to poll.
        py.check_signals()?;
        let generation = &mut *claim(&self.inner, "generation")?;
        let session = &mut *claim(&self.session, "session")?;
        interruptible(py, None, |run| generation.next(session, run))
    }
}
