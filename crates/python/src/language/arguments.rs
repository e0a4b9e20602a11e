//! Tokens, messages, prompts and the options of an answer, from Python's objects.

use demitasse::{GenerateOptions, Message, Tokenizer};
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyMapping, PyString};

use crate::arguments::size;
use crate::errors::wrong_type;

type Object<'py> = Bound<'py, PyAny>;

/// The items of a list or the like. Text and mappings can be iterated too, but are mistakes here.
fn items<'py>(object: &Object<'py>, place: &str, expected: &str) -> PyResult<Vec<Object<'py>>> {
    let is_mistake = object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyBytes>()
        || object.is_instance_of::<PyByteArray>()
        || object.cast::<PyMapping>().is_ok();
    match object.try_iter() {
        Ok(items) if !is_mistake => items.collect(),
        _ => Err(wrong_type(place, object, expected)),
    }
}

pub(super) fn text(object: &Object<'_>, place: &str) -> PyResult<String> {
    let text = object.cast::<PyString>().map_err(|_| wrong_type(place, object, "a str"))?;
    Ok(text.to_str()?.into())
}

pub(super) fn tokens(object: &Object<'_>) -> PyResult<Vec<u32>> {
    each_token(&items(object, "tokens", "a sequence of integers")?, "tokens")
}

fn each_token(items: &[Object<'_>], name: &str) -> PyResult<Vec<u32>> {
    let token = |(at, item): (usize, &Object<'_>)| match item.extract::<u32>() {
        Ok(token) if !item.is_instance_of::<PyBool>() => Ok(token),
        Err(error) if error.is_instance_of::<PyOverflowError>(item.py()) => {
            Err(PyIndexError::new_err(format!(
                "{name}[{at}] is {item}, which is out of range for a token"
            )))
        }
        _ => Err(wrong_type(&format!("{name}[{at}]"), item, "an integer")),
    };
    items.iter().enumerate().map(token).collect()
}

pub(super) fn messages(object: &Object<'_>) -> PyResult<Vec<Message>> {
    each_message(&items(object, "messages", "a list of messages")?)
}

fn each_message(items: &[Object<'_>]) -> PyResult<Vec<Message>> {
    let message = |(at, item): (usize, &Object<'_>)| {
        let place = format!("messages[{at}]");
        let fields = item.cast::<PyMapping>().map_err(|_| wrong_type(&place, item, "a dict"))?;
        if !(fields.len()? == 2 && fields.contains("role")? && fields.contains("content")?) {
            return Err(PyValueError::new_err(format!(
                "{place} has the keys {}, but must have just 'role' and 'content'",
                fields.keys()?
            )));
        }
        let field = |key| text(&fields.get_item(key)?, &format!("{place}['{key}']"));
        Ok(Message::new(field("role")?, field("content")?))
    };
    items.iter().enumerate().map(message).collect()
}

pub(super) enum Prompt {
    Text(String),
    Messages(Vec<Message>),
    Tokens(Vec<u32>),
}

impl Prompt {
    pub(super) fn new(object: &Object<'_>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            return text(object, "prompt").map(Self::Text);
        }
        let items = items(object, "prompt", "a str, a list of messages or a list of tokens")?;
        match items.first() {
            None => Err(PyValueError::new_err("prompt has no messages and no tokens")),
            Some(first) if first.hasattr("__index__")? => {
                each_token(&items, "prompt").map(Self::Tokens)
            }
            Some(_) => each_message(&items).map(Self::Messages),
        }
    }

    pub(super) fn encode(self, tokenizer: &Tokenizer) -> demitasse::Result<Vec<u32>> {
        match self {
            Self::Text(text) => tokenizer.encode_prompt(&text),
            Self::Messages(messages) => tokenizer.encode_chat(&messages),
            Self::Tokens(tokens) => Ok(tokens),
        }
    }
}

/// The keywords of `generate`.
pub(super) struct Keywords<'a, 'py> {
    pub max_tokens: Option<&'a Object<'py>>,
    pub temperature: Option<&'a Object<'py>>,
    pub top_k: Option<&'a Object<'py>>,
    pub top_p: Option<&'a Object<'py>>,
    pub seed: Option<&'a Object<'py>>,
    pub stop: Option<&'a Object<'py>>,
}

impl Keywords<'_, '_> {
    pub(super) fn options(&self) -> PyResult<GenerateOptions> {
        let number = |object: &Object<'_>, name| {
            object.extract::<f32>().map_err(|_| wrong_type(name, object, "a number"))
        };
        let mut options = GenerateOptions::new();
        if let Some(tokens) = self.max_tokens {
            options = options.max_tokens(size(tokens, "max_tokens")?);
        }
        if let Some(temperature) = self.temperature {
            options = options.temperature(number(temperature, "temperature")?);
        }
        if let Some(tokens) = self.top_k {
            options = options.top_k(size(tokens, "top_k")?);
        }
        if let Some(probability) = self.top_p {
            options = options.top_p(number(probability, "top_p")?);
        }
        if let Some(seed) = self.seed {
            options = options.seed(size(seed, "seed")? as u64);
        }
        let stops = match self.stop {
            None => Vec::new(),
            Some(stop) if stop.is_instance_of::<PyString>() => vec![stop.clone()],
            Some(stops) => items(stops, "stop", "a str or a list of them")?,
        };
        stops.iter().try_fold(options, |options, stop| Ok(options.stop(text(stop, "a stop")?)))
    }
}
