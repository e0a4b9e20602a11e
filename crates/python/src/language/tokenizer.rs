//! `Tokenizer`.

use pyo3::prelude::*;

use super::arguments;
use crate::errors::OrRaise;
use crate::gil::{LONG, detach_if_long};
use crate::model::path_from;

/// The tokenizer and the chat template of a GGUF file, whose weights are not read.
///
/// Raises ValueError if the file is damaged, or has a tokenizer that is not implemented.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct Tokenizer(pub(super) demitasse::Tokenizer);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(path: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, path) = (path.py(), path_from(path, "path", "a path")?);
        py.detach(|| demitasse::Tokenizer::load(path)).or_raise().map(Self)
    }

    /// The number of tokens.
    #[getter]
    fn vocabulary_size(&self) -> usize {
        self.0.vocabulary_size()
    }

    /// The token with which this model's sequences must start, or None.
    #[getter]
    fn first_token(&self) -> Option<u32> {
        self.0.first_token()
    }

    /// The tokens that end an answer.
    #[getter]
    fn end_tokens(&self) -> Vec<u32> {
        self.0.end_tokens().to_vec()
    }

    /// The source of the file's chat template, or None.
    #[getter]
    fn chat_template(&self) -> Option<&str> {
        self.0.chat_template()
    }

    /// The tokens of `text`, without `first_token`.
    ///
    /// With `special=True`, the name of a control token, such as "<|im_end|>", is read as that token.
    /// Otherwise it stays text.
    #[pyo3(signature = (text, special=false))]
    fn encode(&self, text: &Bound<'_, PyAny>, special: bool) -> PyResult<Vec<u32>> {
        let (py, text) = (text.py(), arguments::text(text, "text")?);
        detach_if_long(py, text.len(), || {
            if special { self.0.encode_special(&text) } else { self.0.encode(&text) }
        })
    }

    /// A conversation as the file's template writes it, up to where the assistant's answer begins.
    ///
    /// Each message is a dict with a "role" and a "content". Only the template makes control tokens,
    /// whatever the messages spell. Any `first_token` is included.
    fn encode_chat(&self, messages: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
        let (py, messages) = (messages.py(), arguments::messages(messages)?);
        detach_if_long(py, LONG, || self.0.encode_chat(&messages))
    }

    /// The text of `tokens`, with control tokens by their names. Bytes that are not UTF-8 become U+FFFD.
    fn decode(&self, tokens: &Bound<'_, PyAny>) -> PyResult<String> {
        let (py, tokens) = (tokens.py(), arguments::tokens(tokens)?);
        detach_if_long(py, tokens.len(), || self.0.decode(&tokens))
    }

    fn __repr__(&self) -> String {
        format!("<demitasse.Tokenizer of {} tokens>", self.0.vocabulary_size())
    }
}
