//! `LanguageModel`.

use std::sync::Arc;

use demitasse::Options;
use pyo3::prelude::*;

use super::arguments::Keywords;
use super::session::{Generation, Session};
use super::tokenizer::Tokenizer;
use crate::arguments;
use crate::errors::OrRaise;
use crate::interrupt::Signals;
use crate::model::path_from;

/// A language model, from a GGUF file or the first of its parts. Threads may share one.
///
/// `context` is the most tokens that a session may hold, by default the file's. A cache takes memory
/// only for the tokens that it has. `threads`, `max_memory` and `timeout` are as for `load`.
///
/// Raises OSError if the file cannot be read, and ValueError if it is damaged, or has an
/// architecture, a type or a tensor that is not implemented.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct LanguageModel(demitasse::LanguageModel);

#[pymethods]
impl LanguageModel {
    #[new]
    #[pyo3(signature = (path, threads=None, context=None, max_memory=None, *, timeout=None))]
    fn new(
        path: &Bound<'_, PyAny>,
        threads: Option<&Bound<'_, PyAny>>,
        context: Option<&Bound<'_, PyAny>>,
        max_memory: Option<&Bound<'_, PyAny>>,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (py, path) = (path.py(), path_from(path, "path", "a path")?);
        let threads = threads.map(arguments::threads).transpose()?;
        let options = threads.into_iter().fold(Options::new(), Options::threads);
        let context = context.map(|tokens| arguments::size(tokens, "context")).transpose()?;
        let options = context.into_iter().fold(options, Options::context);
        let max_memory = max_memory.map(arguments::max_memory).transpose()?;
        let options = max_memory.into_iter().fold(options, Options::max_memory);
        let timeout = timeout.map(arguments::timeout).transpose()?;
        let options = timeout.into_iter().fold(options, Options::timeout);
        let signals = Arc::new(Signals::new());
        let polled = Arc::clone(&signals);
        let options = options.stop_if(move || polled.poll());
        signals.finish(py.detach(|| options.load_language_model(path))).map(Self)
    }

    /// The name that the file gives the model, or None.
    #[getter]
    fn name(&self) -> Option<&str> {
        self.0.name()
    }

    /// The file's name for its architecture, such as "qwen3".
    #[getter]
    fn architecture(&self) -> &str {
        self.0.architecture()
    }

    /// The number of logits for each token.
    #[getter]
    fn vocabulary_size(&self) -> usize {
        self.0.vocabulary_size()
    }

    /// The most tokens that a session may hold.
    #[getter]
    fn context(&self) -> usize {
        self.0.context()
    }

    /// The file's `Tokenizer`. If that is not implemented this raises ValueError, but sessions still
    /// give logits.
    #[getter]
    fn tokenizer(&self, py: Python<'_>) -> PyResult<Tokenizer> {
        py.detach(|| self.0.tokenizer().cloned()).or_raise().map(Tokenizer)
    }

    /// A new `Session`, with an empty cache of its own.
    fn session(&self) -> Session {
        Session::new(&self.0)
    }

    /// An iterator over the pieces of text that follow `prompt`. Each has whole characters.
    ///
    /// A list of messages, each a dict with a "role" and a "content", goes through the file's chat
    /// template and is answered. A str is continued as it is, and so is a list of tokens.
    ///
    /// The answer ends when the model ends it, after `max_tokens`, or just before any text in `stop`.
    /// One that outgrows the context raises ValueError. The logits are divided by `temperature`, where
    /// 0 always takes the likeliest token. The choice is among the best `top_k`, where 0 means all, and
    /// then among the fewest that have the probability `top_p`. Those three default to what the file
    /// recommends, or else to 0.8, 40 and 0.95. A `seed` makes the answer repeatable.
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
        self.session().start(prompt, &keywords)
    }

    fn __repr__(&self) -> String {
        format!("<demitasse.LanguageModel {} from {:?}>", self.0.architecture(), self.0.path())
    }
}
